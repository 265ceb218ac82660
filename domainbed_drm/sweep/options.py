"""The flags of `launch`, which are also the keys of a recipe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from domainbed_drm.cli.parsing import Parser, Value, path, whole
from domainbed_drm.cli.run_flags import add_run_flags
from domainbed_drm.errors import InputError, log
from domainbed_drm.processes import usable_cores
from domainbed_drm.spec import RunSpec
from domainbed_drm.sweep.recipes import read_recipe

MOST_PACKED = 8


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    output_dir: str
    run: RunSpec  # the options that all runs share
    names_jobs: bool = True  # whether datasets or algorithms were given
    datasets: Sequence[str] = ("ColoredDigits",)
    algorithms: Sequence[str] = ("ERM", "IRM", "CORAL", "DRM")
    n_hparams: int = 20
    n_hparams_from: int = 0
    n_trials: int = 3
    single_test_envs: bool = False
    single_source: bool = False
    skip_confirmation: bool = False
    dry_run: bool = False
    command_launcher: str = "local"
    workers: int | None = None
    jobs_per_gpu: int | str = 1  # or "auto"
    retries: int = 1
    wait: bool = False
    slurm_partition: str | None = None
    slurm_account: str | None = None
    slurm_time: int = 240
    slurm_gpus: int = 1
    slurm_cpus: int | None = None
    slurm_mem: str | None = None
    slurm_max_parallel: int | None = None
    slurm_runs_per_task: int = 1
    slurm_option: Sequence[str] = ()

    @property
    def packs_by_memory(self) -> bool:
        return self.jobs_per_gpu == "auto"

    def slots_on(self, gpus: Sequence[str]) -> list[str]:
        """A GPU for each job that may run at once. With auto, each job needs a core to feed its GPU."""
        if isinstance(self.jobs_per_gpu, int):
            return (list(gpus) * self.jobs_per_gpu)[: self.workers]
        each = max(1, min(MOST_PACKED, usable_cores() // max(1, len(gpus))))
        return (list(gpus) * each)[: self.workers]


def _minutes(text: str) -> int:
    """A time limit in any of sbatch's forms, rounded up as sbatch does."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)
    if not match:
        raise ValueError(text)
    days, first, second, third = (int(number or 0) for number in match.groups())
    if match[1] or match[4]:
        return (days * 24 + first) * 60 + second + -(-third // 60)
    return first + -(-second // 60)


def _parser(command: str, description: str | None) -> Parser:
    parser = Parser(prog=f"python -m domainbed_drm.sweep {command}", description=description)
    add = parser.add_argument
    add("--recipe", type=path, metavar="FILE", help="a TOML file whose keys are these flags, or quickstart")
    add("--output_dir", type=path, metavar="DIR", help="the sweep's folder")
    add(
        "--datasets",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="names, folder:PATH or manifest:FILE (default: ColoredDigits)",
    )
    add("--algorithms", nargs="+", action="extend", metavar="NAME", help="default: ERM IRM CORAL DRM")
    add(
        "--n_hparams", type=whole(1), metavar="N", help="draws of hyperparameters; draw 0 is the defaults (default: 20)"
    )
    add("--n_hparams_from", type=whole(0), metavar="N", help="the first draw (default: 0)")
    add("--n_trials", type=whole(1), metavar="N", help="repeats of the whole search (default: 3)")
    add("--seed", type=int, metavar="N", help="has no effect, as in DomainBed's sweep")
    parser.switch("single_test_envs", "hold out single domains only, not pairs; leave-one-out needs the pairs")
    parser.switch("single_source", "train on each domain alone, and hold out all the others")
    parser.switch("skip_confirmation", "don't ask first")
    parser.switch("dry_run", "print the jobs and change nothing")
    add("--command_launcher", metavar="NAME", help="local (default), multi_gpu, slurm, dummy or a plugin's")
    add("--workers", type=whole(1, 1024), metavar="N", help="jobs at a time (default on a CPU: the cores, at most 8)")
    packed = Value(
        lambda text: text if text == "auto" else int(text),
        "auto or a whole number from 1 to 64",
        lambda n: n in ("auto", *range(1, 65)),
    )
    add(
        "--jobs_per_gpu",
        type=packed,
        metavar="N|auto",
        help="jobs that share a GPU; auto packs by measured memory (default: 1)",
    )
    add("--retries", type=whole(0, 100), metavar="N", help="further attempts at a failed job (default: 1)")
    add_run_flags(parser)

    word = Value(str, "one word", lambda text: re.fullmatch(r"\S+", text))
    # Slurm may send its warning a minute early, so a shorter limit could leave no time to work.
    limit = Value(_minutes, "minutes, H:MM:SS or D-HH:MM, and at least 3 minutes", lambda minutes: minutes >= 3)
    size = Value(str, "a size such as 32G", lambda text: re.fullmatch(r"\d+([KMGT]B?)?", text, re.IGNORECASE))
    option = Value(str, "NAME or NAME=VALUE, on one line", lambda text: re.fullmatch(r"(--)?[a-z][\w-]*(=.*)?", text))
    parser.switch("wait", "slurm: follow the jobs to their end")
    add("--slurm_partition", type=word, metavar="NAME")
    add("--slurm_account", type=word, metavar="NAME")
    add(
        "--slurm_time",
        type=limit,
        metavar="TIME",
        help="a task's limit, at which it saves and requeues (default: 240 minutes)",
    )
    add("--slurm_gpus", type=whole(0, 64), metavar="N", help="for each task (default: 1)")
    add("--slurm_cpus", type=whole(1, 1024), metavar="N", help="for each task")
    add("--slurm_mem", type=size, metavar="SIZE", help="for each task, such as 32G")
    add("--slurm_max_parallel", type=whole(1), metavar="N", help="tasks of this sweep at once (default: no limit)")
    add("--slurm_runs_per_task", type=whole(1), metavar="N", help="short runs that share one task (default: 1)")
    add("--slurm_option", type=option, action="append", metavar="NAME[=VALUE]", help="any further sbatch option")
    return parser


def read_options(command: str, description: str | None, argv: Sequence[str]) -> LaunchOptions:
    parser = _parser(command, description)
    given = {name: value for name, value in vars(parser.read(argv)).items() if value is not None}
    if "recipe" in given:
        recipe = read_recipe(given["recipe"], parser)
        given = recipe | given | {"hparams": recipe.get("hparams", {}) | given.get("hparams", {})}
    if "output_dir" not in given:
        raise InputError("--output_dir is required: the folder for the sweep's runs")
    if given.pop("seed", 0):
        log.warning("--seed has no effect: as in DomainBed, each run's seed follows from its place in the sweep")
    own = {field.name: given[field.name] for field in fields(LaunchOptions) if field.name in given}
    names_jobs = "datasets" in given or "algorithms" in given
    options = LaunchOptions(run=RunSpec.from_options(given), names_jobs=names_jobs, **own)
    if options.n_hparams_from >= options.n_hparams:
        raise InputError(f"--n_hparams_from {options.n_hparams_from} must be below --n_hparams {options.n_hparams}")
    if options.single_source and options.single_test_envs:
        raise InputError("--single_source contradicts --single_test_envs")
    return options

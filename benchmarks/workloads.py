"""The work that compare.py times. Each function takes one side, and gives its lines' measurements."""

import json
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import made_up
from timing import OURS, Timed, module, records_of, share_scored, timed, timed_sweep

STEPS, CHECKPOINTS = 5001, 51
MNIST_SHARE, CNN_STEPS = 0.1, 15
PACS_SHARE, RESNET_STEPS = 0.015, 6
SWEEP_JOBS, THEIR_TIMED_JOBS = 60, 3


class Measured(NamedTuple):
    seconds: float
    megabytes: float


Lines = dict[str, Measured]


@dataclass(frozen=True)
class Bench:
    scratch: Path
    data_dir: Path
    reference_sweep: Path | None

    @cache  # noqa: B019 - there is one Bench
    def made(self, kind: str, size: float) -> Path:
        return getattr(made_up, kind)(self.scratch / f"{kind}{size}", size)

    @property
    def cache(self) -> dict[str, str]:
        return {"DOMAINBED_DRM_CACHE": str(self.scratch / "cache")}


def _short_run(side: str, steps: int, *flags: object, **variables: str) -> tuple[Timed, dict, float]:
    """With its second record, which follows `steps` steps, and the seconds of that record's evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        flags += ("--checkpoint_freq", steps, "--output_dir", run)
        variables["CUDA_VISIBLE_DEVICES"] = ""
        result = timed(side, *module(side, "train"), *flags, watch=run / "results.jsonl", **variables)
        record = records_of(run)[1]
    first, second = result.line_times[:2]
    return result, record, second - first - steps * record["step_time"]


def resnet50(bench: Bench, side: str) -> Lines:
    """The published setting, with a batch of 8 from each source. No program's time depends on the weights."""
    hparams: dict[str, object] = {"batch_size": 8, "resnet50_augmix": False, "freeze_bn": True}
    hparams |= {"backbone_weights": "random"} if side == OURS else {}
    flags = ["--dataset", "PACS", "--data_dir", bench.made("pacs", PACS_SHARE), "--hparams", json.dumps(hparams)]
    flags += ["--steps", RESNET_STEPS + 1, "--skip_model_save"]  # so the second record scores every image
    images = sum(round(size * PACS_SHARE) for size in made_up.PACS_SIZES.values())

    def lines(*more: str) -> tuple[Measured, Measured]:
        result, record, scoring = _short_run(side, RESNET_STEPS, *flags, *more, RANDOM_RESNET="1")
        return Measured(record["step_time"], result.megabytes), Measured(scoring / images, result.megabytes)

    step, scoring = lines()
    found = {"ResNet-50, a step of 24 images": step, "ResNet-50, scoring an image": scoring}
    if "bf16" in Path("/proc/cpuinfo").read_text():
        step, scoring = lines("--precision", "bf16") if side == OURS else (step, scoring)
        found |= {"The step, ours in bf16": step, "The scoring, ours in bf16": scoring}
    return found


def drm(bench: Bench, side: str) -> Lines:
    """Whole jobs with the CNN, built from a short run on a share of MNIST."""
    plugin = bench.scratch / "scaled.py"  # calibration has to shrink with the data, to be scaled up with it
    plugin.write_text(
        "from domainbed_drm.training.evaluation import split_reader as e\n"
        f"e.CALIBRATION_SAMPLES = round(e.CALIBRATION_SAMPLES * {MNIST_SHARE})\n"
    )
    lines = {}
    for algorithm in ("ERM", "DRM") if side == OURS else ():
        flags = ["--dataset", "ColoredMNIST", "--algorithm", algorithm, "--data_dir", bench.made("mnist", MNIST_SHARE)]
        result, record, scoring = _short_run(side, CNN_STEPS, *flags, "--steps", CNN_STEPS + 2, "--plugin", plugin)
        start = result.line_times[0] - scoring
        evaluations = CHECKPOINTS - 1 + 1 / share_scored(record)  # the last scores everything
        seconds = start + STEPS * record["step_time"] + evaluations * scoring / MNIST_SHARE
        lines[f"ColoredMNIST, CNN, {algorithm}, a job"] = Measured(seconds, result.megabytes)
    return lines


def short_jobs(bench: Bench, side: str) -> Lines:
    def sweep(jobs: int, done: int, launcher: str) -> Measured:
        # DomainBed never gets a batch that is larger than a split, and Debug28's have 13 samples.
        flags = ["--datasets", "Debug28", "--steps", 1, "--hparams", '{"batch_size": 8}', "--data_dir", bench.scratch]
        result = timed_sweep(
            side, done, *flags, "--n_trials", jobs // 3, "--command_launcher", launcher, CUDA_VISIBLE_DEVICES=""
        )
        return Measured(result.seconds, result.megabytes)

    if side == OURS:
        seconds, megabytes = sweep(SWEEP_JOBS, SWEEP_JOBS, "local")
    else:  # its jobs are separate processes, one after another
        start, few = sweep(THEIR_TIMED_JOBS, 0, "dummy").seconds, sweep(THEIR_TIMED_JOBS, THEIR_TIMED_JOBS, "local")
        seconds, megabytes = start + (few.seconds - start) * SWEEP_JOBS / THEIR_TIMED_JOBS, few.megabytes
    return {f"{SWEEP_JOBS} one-step jobs, a job": Measured(seconds / SWEEP_JOBS, megabytes)}


def _part(bench: Bench, side: str, *words: object, one_core: bool = False) -> Measured:
    def pin() -> None:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    script = Path(__file__).with_name("parts.py")
    result = timed(side, script, side, *words, prepare=pin if one_core else None, **bench.cache)
    return Measured(float(result.output.split()[-1]), result.megabytes)


def images(bench: Bench, side: str) -> Lines:
    is_real = (bench.data_dir / "PACS").is_dir()
    data_dir, name = (bench.data_dir, "PACS") if is_real else (bench.made("pacs", 1.0), "Made-up PACS")
    return {
        f"{name} to evaluation, an image": _part(bench, side, "evaluation", data_dir),
        f"{name} to training on one core, an image": _part(bench, side, "training", data_dir, one_core=True),
    }


def coral(bench: Bench, side: str) -> Lines:
    return {"CORAL's penalty": _part(bench, side, "coral")}


def _command(side: str, *words: object, **variables: str) -> Measured:
    result = timed(side, *words, **variables)
    return Measured(result.seconds, result.megabytes)


def collector(bench: Bench, side: str) -> Lines:
    sweeps = {"Collector, reference sweep": bench.reference_sweep} if bench.reference_sweep else {}
    sweeps |= {f"Collector, {runs:,} runs": bench.made("sweep", runs) for runs in [1200] * (side == OURS) + [12000]}
    return {
        name: _command(side, *module(side, "collect_results"), "--input_dir", path) for name, path in sweeps.items()
    }


def many_images(bench: Bench, side: str) -> Lines:
    """From an empty cache to the end of a run that scores every image."""
    lines = {}
    for share in (0.1, 1.0) if side == OURS else ():
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--dataset", f"folder:{bench.made('pacs', share)}/PACS", "--steps", 1, "--device", "cpu"]
            flags += ["--hparams", '{"backbone": "mlp", "data_augmentation": false}', "--cache_dir", f"{folder}/cache"]
            count = sum(round(size * share) for size in made_up.PACS_SIZES.values())
            lines[f"A run on {count:,} images"] = _command(
                side, *module(side, "train"), *flags, "--output_dir", f"{folder}/run"
            )
    return lines


def many_jobs(bench: Bench, side: str) -> Lines:
    if side != OURS:
        return {}
    flags = [
        "--datasets",
        "PACS",
        "--algorithms",
        "ERM",
        "IRM",
        "CORAL",
        "DRM",
        "DRM_CORAL",
        "--n_hparams",
        200,
        "--n_trials",
        5,
    ]
    sweep = [*module(side, "sweep"), "launch", *flags, "--output_dir", bench.scratch / "many_jobs"]
    lines = {"--dry_run of 50,000 jobs": _command(side, *sweep, "--dry_run")}
    if not (bench.scratch / "many_jobs").exists():
        timed(side, Path(__file__).with_name("half_done_sweep.py"), *sweep[2:])
    return lines | {"status of 50,000 jobs": _command(side, *sweep[:2], "status", *sweep[-2:])}


WORKLOADS = {
    work.__name__: work for work in (resnet50, drm, short_jobs, images, coral, collector, many_images, many_jobs)
}

import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.registry import ALGORITHMS, dataset_info
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.spec.search import space_of
from domainbed_drm.training.batches.splits import make_splits
from domainbed_drm.training.run import Run

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PROBES = ROOT / "tests/plugins/probes.py"
MLP = '{"backbone": "mlp"}'
# The flags of a sweep of three quick jobs for each algorithm.
TINY = ["--datasets", "Debug28", "--n_hparams", 1, "--n_trials", 1, "--steps", 2, "--hparams", MLP]
TINY += ["--single_test_envs", "--skip_confirmation", "--output_dir", "out"]
INLINE = ["--command_launcher", "inline"]  # starts no process, and the jobs see a test's patches
SHAPE = (2, 28, 28)
ON_ANY_BACKBONE = [name for name in ALGORITHMS.builtins if "MIRO" not in name and not ALGORITHMS[name].FITS_ONCE]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def has_traceback(messages):
    """Of the command's own. A launch quotes a failed job's log behind a bar."""
    return any("Traceback" in line and not line.startswith("  | ") for line in messages.splitlines())


def spawn(module, *words, **options):
    """`python -m MODULE WORDS` as a real process."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
    return subprocess.Popen([sys.executable, "-m", module, *map(str, words)], text=True, **options)


def finish(process, expect=0):
    result = Result(0, *process.communicate(timeout=500))._replace(status=process.returncode)
    assert result.status == expect and not has_traceback(result.err), result.err
    return result


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def children(pid):
    listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [int(child) for child in listing.split()]


def workers_of(launcher):
    return [worker for fork_server in children(launcher.pid) for worker in children(fork_server)]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def records(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = (Path(folder) / "results.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def outcome(folder):
    """A run's records, less what may differ between two runs of the same thing."""
    incidental = ("args", "step_time", "inference_time", "mem_gb", "plugins", "summaries")
    return [{key: value for key, value in record.items() if key not in incidental} for record in records(folder)]


def run_folders(sweep="out"):
    return sorted(path for path in Path(sweep).glob("[!.]*") if path.is_dir())


def weights(folder, name="model.pkl"):
    return torch.load(Path(folder) / name, weights_only=True)["model_dict"]


def same_tensors(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class StopAt(StopRequest):
    """Asks to stop the nth time that the run looks, be that between steps or within an evaluation."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def __bool__(self):
        self.looks -= 1
        return self.looks < 0


def train(output_dir, stop=None, **options):
    """Whether the run finished."""
    options = {"dataset": "Debug28", "steps": 6, "checkpoint_freq": 2, "hparams": {"backbone": "mlp"}} | options
    Path(output_dir).mkdir(exist_ok=True)
    with Run(RunSpec(output_dir=str(output_dir), **options)) as run:
        return run.train(StopRequest() if stop is None else stop)


def search_space(algorithm, dataset, overrides=None):
    return space_of(
        ALGORITHMS[algorithm] if isinstance(algorithm, str) else algorithm, dataset_info(dataset), overrides
    )


def build(name, domains=3, classes=4, **hparams):
    torch.manual_seed(0)
    values = search_space(name, "ColoredMNIST").values() | {"backbone": "mlp"} | hparams
    return ALGORITHMS[name](SHAPE, classes, domains, values)


def minibatches(seed, domains=3, classes=4, size=8, shape=SHAPE):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, *shape, generator=generator) + k, torch.randint(classes, (size,), generator=generator))
        for k in range(domains)
    ]


def noise_image(seed, size=(20, 16)):
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(size[1], size[0], 3), dtype=np.uint8))


def make_images(root, domains=("a", "b"), classes=("cat", "dog"), count=3):
    """Noise images as root/domain/class/N.png. Returns (path below root, class, domain) for each."""
    rows = [(f"{d}/{c}/{n}.png", c, d) for d in domains for c in classes for n in range(count)]
    for seed, (path, _, _) in enumerate(rows):
        (Path(root) / path).parent.mkdir(parents=True, exist_ok=True)
        noise_image(seed).save(Path(root) / path)
    return rows


def traces(**where):
    lines = Path("traces.jsonl").read_text().splitlines() if Path("traces.jsonl").exists() else []
    return [trace for trace in map(json.loads, lines) if where.items() <= trace.items()]


def status(cli):
    return json.loads(cli("sweep", "status", "--output_dir", "out", "--format", "json").out)


def status_counts(cli):
    return {state: count for state, count in status(cli).items() if isinstance(count, int) and count}


def make_camelyon(root):
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for row, (x, center) in enumerate((x, center) for x in range(5) for center in range(5)):
        lines.append(f"{row},00{center},0,{x},0,{x % 2},{center},{center},0")
        patch = Path(root, f"patches/patient_00{center}_node_0/patch_patient_00{center}_node_0_x_{x}_y_0.png")
        patch.parent.mkdir(parents=True, exist_ok=True)
        noise_image(row).save(patch)
    Path(root, "metadata.csv").write_text("\n".join(lines))
    Path(root, "RELEASE_v1.0.txt").touch()


def in_pieces(folder, looks, **options):
    """Trains with a stop at each `looks`, and returns the number of stops."""
    for stops in range(30):
        if train(folder, StopAt(looks), **options):
            return stops
    raise AssertionError("the run gets no further")


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def code_block(page, language):
    return code_blocks(page, language)[0]


def commands_in(text):
    """The words after `python -m domainbed_drm`, with a module such as .sweep as the first of them."""
    found = re.findall(r"^ *python -m domainbed_drm[. ](.*)", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in found]


def split_domain(size, domain, trial_seed, holdout_fraction, held_out, uda_fraction=0.0):
    """The indices that a run gives each split of one domain. The dataset serves only for its number of domains."""
    spec = RunSpec(
        dataset="RotatedMNIST",
        test_envs=(domain,) if held_out else (),
        trial_seed=trial_seed,
        holdout_fraction=holdout_fraction,
        uda_holdout_fraction=uda_fraction,
    )
    splits = make_splits(spec, [size] * len(spec.info.domains))
    return {split.part: split.indices for split in splits if split.domain == domain}

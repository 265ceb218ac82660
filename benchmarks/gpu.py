"""Run the CUDA tests, then measure finished jobs an hour on one GPU. It needs no network and no data.

Each side runs the same sweep with jobs of two short lengths, and the time of 5,001 steps follows from the line through
them. With DOMAINBED_DIR set, DomainBed is measured too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from tabulate import tabulate

import made_up
from timing import OURS, THEIRS, has_clone, module, timed, timed_sweep

STEPS = 5001


@dataclass(frozen=True)
class Work:
    dataset: str
    data: str
    checkpoint_freq: int
    jobs: int
    fastest_precision: str


WORK = [Work("ColoredMNIST", "mnist", 100, 6, "tf32"), Work("PACS", "pacs", 300, 4, "bf16")]


def hparams_flag(**hparams: object) -> list[str]:
    return ["--hparams", json.dumps(hparams)]


def jobs_an_hour(work: Work, side: str, tuned: bool, scratch: Path, rehearsal: bool) -> float:
    frequency = 1 if rehearsal else work.checkpoint_freq
    lengths = 1, 1 + frequency * (5 if work.data == "mnist" else 1)
    small = {"batch_size": 2, "resnet18": work.data == "pacs"} if rehearsal else {}
    variables = {"DOMAINBED_DRM_CACHE": str(scratch / "cache"), "RANDOM_RESNET": "yes"}
    variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def seconds_a_job(steps: int) -> float:
        flags = ["--data_dir", scratch, "--steps", steps, "--checkpoint_freq", frequency]
        if side == THEIRS:  # its sweep gives a GPU one job at a time
            flags += ["--dataset", work.dataset, *hparams_flag(resnet50_augmix=False, freeze_bn=True, **small)]
            with tempfile.TemporaryDirectory() as output:
                return timed(side, *module(side, "train"), *flags, "--output_dir", output, **variables).seconds
        images = {"backbone_weights": "random", "batched_augmentation": tuned} if work.data == "pacs" else {}
        flags += ["--datasets", work.dataset, *hparams_flag(**images, **small), "--jobs_per_gpu", "auto"]
        flags += ["--n_trials", 2 if work.data == "mnist" else 1]
        if tuned:  # a CPU without bf16 instructions takes minutes for one step of a ResNet
            flags += ["--eval", "selected", "--precision", "tf32" if rehearsal else work.fastest_precision]
        return timed_sweep(side, work.jobs, *flags, **variables).seconds / work.jobs

    if side == OURS and work.data == "pacs":
        seconds_a_job(1)  # fills the image cache, which would otherwise count against the short length alone
    short, long = map(seconds_a_job, lengths)
    print(f"{work.dataset}, {side}{', tuned' * tuned}: {short:.1f} s and {long:.1f} s a job", file=sys.stderr)
    return 3600 / (short + max(0, long - short) * (STEPS - 1) / (lengths[1] - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearsal", action="store_true", help="tiny sizes and no GPU, to try the script itself")
    rehearsal = parser.parse_args().rehearsal
    if not (rehearsal or torch.cuda.is_available()):
        sys.exit("error: torch sees no CUDA device")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], cwd=Path(__file__).parent.parent)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for work in WORK:
            getattr(made_up, work.data)(Path(folder), 0.004 if rehearsal else 1.0)
            sides = [(THEIRS, False)] * has_clone() + [(OURS, False), (OURS, True)]
            rates = {pair: jobs_an_hour(work, *pair, Path(folder), rehearsal) for pair in sides}
            for (side, tuned), rate in rates.items():
                ratio = f"{rate / rates[THEIRS, False]:.1f}×" if has_clone() else ""
                rows.append([work.dataset, side + ", tuned" * tuned, f"{rate:.1f}", ratio])
    print("A rehearsal: these figures mean nothing." if rehearsal else torch.cuda.get_device_name())
    print(tabulate(rows, ["Dataset", "Program", "Jobs an hour", "Ratio"], "github", disable_numparse=True))
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()

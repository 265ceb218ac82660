"""python benchmarks/light_jobs.py [DATA_DIR]

The time of a DRM job with the MLP on ColoredMNIST, as a multiple of ERM's, in a process that is already warm.
"""

import sys
import tempfile
import time
from statistics import median

from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.training.run import Run

STEPS, REPEATS = 1001, 5
JOBS = {"ERM": ("ERM", {}), "DRM": ("DRM", {}), "DRM with pem alone": ("DRM", {"drm_selectors": ["pem"]})}


def seconds(algorithm: str, hparams: dict, steps: int = STEPS) -> float:
    data_dir, start = (*sys.argv, "datasets")[1], time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        options = {"algorithm": algorithm, "hparams": {"backbone": "mlp"} | hparams, "steps": steps}
        with Run(RunSpec(dataset="ColoredMNIST", data_dir=data_dir, output_dir=folder, device="cpu", **options)) as run:
            run.train(StopRequest())
    return time.process_time() - start


if __name__ == "__main__":
    with keep_warm():
        seconds("DRM", {}, steps=1)
        repeats = [{name: seconds(*job) for name, job in JOBS.items()} for _ in range(REPEATS)]
    for name in JOBS:
        ratios = [own[name] / own["ERM"] for own in repeats]
        spread = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {median(own[name] for own in repeats):.1f} s, {spread}")

"""From a spec to data that is ready to be read."""

import torch

from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.processes import most_threads
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.runtime.gpu import require_gpu
from domainbed_drm.runtime.randomness import seed_everything
from domainbed_drm.training.batches.cached_images import use_cache
from domainbed_drm.training.batches.loader import Loader
from domainbed_drm.training.batches.run_data import RunData, open_data, report_on_data
from domainbed_drm.training.batches.sampling import refuse_equal_views

MOST_LOADER_WORKERS = 8


def prepare_data(
    spec: RunSpec, hparams: Hparams, device: torch.device, cores: int, *, check_images: bool = False, views: int = 1
) -> tuple[RunData, Loader]:
    """Seeds the process, and sets its threads. The caller closes the loader."""
    if device.type == "cuda":
        require_gpu(device.index or 0)
    torch.set_num_threads(min(cores, most_threads()))
    seed_everything(spec.start_seed)
    data = open_data(spec, hparams, device)
    if check_images:
        data.check_images()
        report_on_data(spec)
    refuse_equal_views(spec, hparams, data, views)
    workers = min(cores, MOST_LOADER_WORKERS) if spec.loader_workers is None else spec.loader_workers
    use_cache(spec, data, device, workers)
    loader = Loader(data.domains, device, workers)
    # A light network gains little from threads, and on one its rounding is the same on any share of cores.
    if data.is_light:
        torch.set_num_threads(1)
    return data, loader

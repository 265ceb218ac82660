"""Domain-specific Risk Minimization and its baselines, on DomainBed's protocol."""

from typing import TYPE_CHECKING

from domainbed_drm.lazy import lazy_names

__version__ = "0.1.0"

if TYPE_CHECKING:
    from domainbed_drm.algorithms.base import Algorithm
    from domainbed_drm.registry import register_algorithm, register_dataset, register_launcher, register_selector
    from domainbed_drm.seeding import seed_hash
    from domainbed_drm.training.model_file import load_model

__all__ = [
    "Algorithm",
    "load_model",
    "register_algorithm",
    "register_dataset",
    "register_launcher",
    "register_selector",
    "seed_hash",
]

__getattr__ = lazy_names(
    __name__,
    {
        "algorithms.base": ["Algorithm"],
        "registry": ["register_algorithm", "register_dataset", "register_launcher", "register_selector"],
        "seeding": ["seed_hash"],
        "training.model_file": ["load_model"],
    },
)

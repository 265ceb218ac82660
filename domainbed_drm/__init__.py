"""Domain-specific Risk Minimization and its baselines, on DomainBed's protocol."""

from typing import TYPE_CHECKING

from domainbed_drm import aliases
from domainbed_drm.core.lazy import lazy_names

__version__ = "0.2.0"

if TYPE_CHECKING:
    from domainbed_drm.adapters.base import Adapter
    from domainbed_drm.algorithms.base import Algorithm, Prediction
    from domainbed_drm.api import evaluate_sweep, fit_model, load_results, run_sweep, train_run
    from domainbed_drm.core.errors import InputError, Unfinished
    from domainbed_drm.core.hparams import Hparam
    from domainbed_drm.core.metrics import Metric
    from domainbed_drm.core.registry import (
        register_adapter,
        register_algorithm,
        register_backbone,
        register_dataset,
        register_hook,
        register_launcher,
        register_metric,
        register_selector,
    )
    from domainbed_drm.core.seeding import seed_hash
    from domainbed_drm.core.variants import Variant
    from domainbed_drm.hooks.base import Hook
    from domainbed_drm.training.model_file import load_model

__all__ = [
    "Adapter",
    "Algorithm",
    "Hook",
    "Hparam",
    "InputError",
    "Metric",
    "Prediction",
    "Unfinished",
    "Variant",
    "evaluate_sweep",
    "fit_model",
    "load_model",
    "load_results",
    "register_adapter",
    "register_algorithm",
    "register_backbone",
    "register_dataset",
    "register_hook",
    "register_launcher",
    "register_metric",
    "register_selector",
    "run_sweep",
    "seed_hash",
    "train_run",
]

__getattr__ = lazy_names(
    __name__,
    {
        "adapters.base": ["Adapter"],
        "algorithms.base": ["Algorithm", "Prediction"],
        "api": ["evaluate_sweep", "fit_model", "load_results", "run_sweep", "train_run"],
        "core.errors": ["InputError", "Unfinished"],
        "core.hparams": ["Hparam"],
        "core.metrics": ["Metric"],
        "core.registry": [name for name in __all__ if name.startswith("register_")],
        "core.seeding": ["seed_hash"],
        "core.variants": ["Variant"],
        "hooks.base": ["Hook"],
        "training.model_file": ["load_model"],
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


aliases.install()

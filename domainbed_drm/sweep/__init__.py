"""Sweeps: jobs, recipes, state and launchers."""

from domainbed_drm.core.lazy import lazy_names

__getattr__ = lazy_names(
    __name__,
    {
        "jobs": ["Job"],
        "launchers.base": ["JobEnd", "Launcher"],
        "options": ["SweepOptions"],
    },
)

"""Sweeps: jobs, recipes, state and launchers."""

from domainbed_drm.lazy import lazy_names

__getattr__ = lazy_names(
    __name__, {"jobs": ["Job"], "launchers.base": ["JobEnd", "Launcher"], "options": ["LaunchOptions"]}
)

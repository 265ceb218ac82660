"""Tells an author in seconds whether an algorithm, a hook or an adapter is fit for a sweep."""

from domainbed_drm.testing.adapter import check_adapter
from domainbed_drm.testing.algorithm import check_algorithm, run_checks
from domainbed_drm.testing.hook import check_hook
from domainbed_drm.testing.verdicts import Unfit

__all__ = ["Unfit", "check_adapter", "check_algorithm", "check_hook", "run_checks"]

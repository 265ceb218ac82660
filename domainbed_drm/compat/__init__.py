"""Everything that knows about DomainBed and its forks: the package, its records and its models."""

from typing import TYPE_CHECKING

from domainbed_drm.core.lazy import lazy_names

if TYPE_CHECKING:
    from domainbed_drm.compat.inside_domainbed import install

__all__ = ["install"]
__getattr__ = lazy_names(__name__, {"inside_domainbed": ["install"]})

"""Running beside DomainBed's package: its algorithms in our sweeps, and ours in its scripts."""

from domainbed_drm.compat.inside_domainbed import install

__all__ = ["install"]

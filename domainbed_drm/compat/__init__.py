"""Everything that knows about the `domainbed` package. See docs/domainbed.md."""

from domainbed_drm.compat.inside_domainbed import install

__all__ = ["install"]

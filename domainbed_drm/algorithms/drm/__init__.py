"""Domain-specific risk minimization: the model, its selectors, and how they weigh its heads."""

from domainbed_drm.algorithms.drm.model import DRM, DRM_CORAL, DRM_Pooled, DRM_Separate

__all__ = ["DRM", "DRM_CORAL", "DRM_Pooled", "DRM_Separate"]

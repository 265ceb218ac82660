"""Domain-specific risk minimization: the model, and the selectors and the mixture that weigh its heads."""

from domainbed_drm.algorithms.drm.model import DRM, DRM_CORAL, DRM_Pooled, DRM_Separate
from domainbed_drm.algorithms.drm.residual import DRM_Residual

__all__ = ["DRM", "DRM_CORAL", "DRM_Pooled", "DRM_Residual", "DRM_Separate"]

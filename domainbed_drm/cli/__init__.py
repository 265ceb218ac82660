"""What the command lines share, and the small commands of `python -m domainbed_drm`."""

"""python -m domainbed_drm check"""

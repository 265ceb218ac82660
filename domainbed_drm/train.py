"""python -m domainbed_drm.train"""

import sys

from domainbed_drm.cli.train import main

if __name__ == "__main__":
    sys.exit(main())

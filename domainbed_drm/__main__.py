"""python -m domainbed_drm"""

import sys

from domainbed_drm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

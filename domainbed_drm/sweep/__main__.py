"""python -m domainbed_drm.sweep"""

import sys

from domainbed_drm.cli.sweep import main

if __name__ == "__main__":
    sys.exit(main())

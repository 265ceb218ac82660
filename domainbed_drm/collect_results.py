"""python -m domainbed_drm.collect_results"""

import sys

from domainbed_drm.cli.collect import main

if __name__ == "__main__":
    sys.exit(main())

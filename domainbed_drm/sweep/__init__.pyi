from .launchers.base import JobEnd as JobEnd
from .launchers.base import Launcher as Launcher
from .planning.jobs import Job as Job
from .planning.sweep_options import SweepOptions as SweepOptions

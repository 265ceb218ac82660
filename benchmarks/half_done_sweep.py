"""Takes the flags of `launch`, and leaves the folder of a sweep in mid-course: 80% done, 5% failed, 5% interrupted."""

import sys

from domainbed_drm.cli.sweep import read_options
from domainbed_drm.core.store.records import DONE
from domainbed_drm.sweep.planning.jobs import make_jobs
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

options = read_options("launch", None, sys.argv[2:])
jobs, sweep = make_jobs(options), SweepFolder(options.output_dir)
sweep.path.mkdir()
with sweep.announce(jobs):
    for number, job in enumerate(jobs[: len(jobs) * 9 // 10]):
        job.folder.path.mkdir()
        with job.folder.claim(wait=0):
            job.folder.results.touch()
            job.folder.write_progress(301, 60.0)
        if number % 18 > 1:
            (job.folder.path / DONE).touch()
        elif number % 18:
            job.folder.write_failure("made up")

"""Worker processes that run one job after another, for the local, multi_gpu and Slurm launchers."""

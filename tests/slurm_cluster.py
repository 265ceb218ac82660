"""A real Slurm on this machine, with two stand-in GPUs, that listens on a private loopback only."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from helpers import unavailable, wait_until

CLIENTS = ["sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo"]
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={0}/munge.sock,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=20
MaxArraySize=2
JobSubmitPlugins=lua
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


# MaxSubmitJobs needs an accounting database. For jobs with this comment, the controller refuses as it would at 1.
# It counts what it has accepted, since slurm.jobs may not list the newest job yet.
SUBMIT_LIMIT = """
local accepted = 0
function slurm_job_submit(request)
  if request.comment ~= "one at a time" then return slurm.SUCCESS end
  local ended = 0
  for _, job in pairs(slurm.jobs) do
    if job.comment == request.comment and job.job_state > 1 then ended = ended + 1 end
  end
  if request.array_inx ~= nil or accepted > ended then
    slurm.log_user("AssocMaxSubmitJobLimit")
    return slurm.ERROR
  end
  accepted = accepted + 1
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


@contextmanager
def slurm_cluster():
    """Yields the environment variables with which Slurm's commands reach it."""
    search = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    programs = {
        name: shutil.which(name, path=search) for name in [*CLIENTS, "slurmctld", "slurmd", "munged", "ip", "nsenter"]
    }
    if not all(programs.values()):
        unavailable(f"Slurm can't be started without {[name for name, path in programs.items() if not path]}")
    if os.geteuid() != 0 or subprocess.run(["unshare", "-n", "true"]).returncode:
        unavailable("Slurm can be started only by root, with a network namespace")

    home = Path(tempfile.mkdtemp(prefix="slurm"))  # short, since it holds a socket
    home.chmod(0o755)
    for name in ("state", "spool", "dev", "bin"):
        (home / name).mkdir()
    (home / "munge.key").write_bytes(os.urandom(1024))
    (home / "munge.key").chmod(0o600)
    for index, minor in enumerate([3, 5]):
        subprocess.run(["mknod", home / f"dev/gpu{index}", "c", "1", str(minor)], check=True)
    (home / "gres.conf").write_text(f"NodeName=localhost Name=gpu File={home}/dev/gpu[0-1]\n")
    (home / "job_submit.lua").write_text(SUBMIT_LIMIT)
    (home / "slurm.conf").write_text(CONFIG.format(home))
    variables = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{home}/bin:{search}"}
    environment = os.environ | variables
    processes = []

    def start(*words):
        with (home / "log").open("a") as log:
            processes.append(subprocess.Popen(words, env=environment, stdout=log, stderr=log, cwd=home))

    def output(*words):
        return subprocess.run(words, env=environment, capture_output=True, text=True).stdout

    try:
        start(
            "unshare",
            "-n",
            "sh",
            "-c",
            "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch up && exec sleep 3600",
        )
        wait_until((home / "up").exists, 30)
        inside = [programs["nsenter"], f"--net=/proc/{processes[0].pid}/ns/net"]
        for name in CLIENTS:
            (home / "bin" / name).write_text(f'#!/bin/sh\nexec {" ".join(inside)} {programs[name]} "$@"\n')
            (home / "bin" / name).chmod(0o755)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start(*inside, "munged", "-F", "-f", f"--socket={home}/munge.sock", *files)
        wait_until((home / "munge.sock").exists, 30)
        start(*inside, "slurmctld", "-D")
        start(*inside, "slurmd", "-D", "-N", "localhost")
        wait_until(lambda: output("sinfo", "-h", "-o", "%T").strip() == "idle", 90)
        yield variables
        output("scancel", "--user=root")
        wait_until(lambda: not output("squeue", "-h"), 60)
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()
        shutil.rmtree(home, ignore_errors=True)

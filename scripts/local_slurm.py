"""Run a command beside a real SLURM of one node, which listens on loopback and is gone afterwards.

    sudo apt-get install slurmctld slurmd slurm-client munge
    sudo python scripts/local_slurm.py .venv/bin/pytest -m slurm

It needs root, but no systemd and no cgroups, and it leaves any other SLURM on the machine alone.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SETTINGS = """\
ClusterName=vlmexp
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=1,sched_interval=2
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES
"""


@contextmanager
def local_slurm() -> Iterator[dict[str, str]]:
    """Yield the environment in which sbatch and its kin reach it."""
    search = f"{os.environ['PATH']}:/usr/sbin"
    if os.geteuid() or not all(shutil.which(name, path=search) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as stack:
        folder = Path(name)
        folder.chmod(0o755)
        environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "VLMEXP_TEST_SLURM": "1", "PATH": search}
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, ports=_free_ports(2)))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command: str) -> None:
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        def ask(*command: str) -> str:
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        def wait_until(condition: Callable[[], object]) -> None:
            deadline = time.monotonic() + 90
            while not condition():
                if time.monotonic() > deadline:
                    sys.exit(f"SLURM does not respond:\n{(folder / 'daemons.log').read_text()[-4000:]}")
                time.sleep(0.2)

        ask("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield environment
        finally:
            ask("scancel", "--user=root")
            wait_until(lambda: not ask("squeue", "--noheader"))


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with local_slurm() as slurm:
        status = subprocess.run(sys.argv[1:], env=slurm).returncode
    sys.exit(status)

"""A real Slurm cluster of a controller and some nodes, each in a network namespace."""

import shutil
import subprocess

from harness import until

PROGRAMS = ("slurmctld", "slurmd", "srun", "sinfo", "munged")


def missing_programs():
    return [program for program in PROGRAMS if not shutil.which(program)]


class Slurm:
    def __init__(self, lab, network, names):
        self._lab, folder = lab, lab.directory
        self.head, nodes = network.host("head"), [network.host(name) for name in names]
        for host in (self.head, *nodes):
            host.set_hosts_file("\n".join(f"{each.address} {each.name}" for each in (self.head, *nodes)))
        self._config = folder / "slurm.conf"
        self._config.write_text(
            f"""
            ClusterName=test
            SlurmctldHost=head
            SlurmUser=root
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/head.pid
            SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            SelectType=select/cons_tres
            SchedulerParameters=bf_interval=1
            SlurmdParameters=config_overrides
            NodeName={",".join(names)} CPUs=4
            PartitionName=all Nodes=ALL Default=YES
            """
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but to look for one fails
        (folder / "munge.key").write_text("the key of a cluster that only this test can reach")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        lab.start(["munged", "--foreground", "--force", f"--socket={folder}/munge", *files])
        until((folder / "munge").exists, "munged")
        self.start(["slurmctld", "-D"])
        for node in nodes:
            (folder / f"spool-{node.name}").mkdir()
            lab.start(["slurmd", "-D"], prefix=node.prefix, SLURM_CONF=self._config)
        until(lambda: self._idle_nodes() == len(nodes), "Slurm's nodes")

    def start(self, command, **variables):
        return self._lab.start(command, prefix=self.head.prefix, SLURM_CONF=self._config, **variables)

    def _idle_nodes(self):
        command = [*self.head.prefix, "env", f"SLURM_CONF={self._config}", "sinfo", "-hN", "-o", "%t"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split().count("idle")

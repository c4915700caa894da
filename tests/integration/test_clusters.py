"""The examples, under the launchers of clusters."""

import re
import sys

import pytest

from environments import environment
from harness import BIN, ROOT

EXAMPLES = ROOT / "examples"
STATISTICS = [sys.executable, EXAMPLES / "shard_statistics.py"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def summary(size):
    return f"{size} ranks, 1,000,000 numbers, mean 499999.5\n"


def test_two_jobs_at_once_under_open_mpi(lab):
    jobs = {n: lab.start([BIN / "mpiexec", "--oversubscribe", "-n", n, *STATISTICS], **AS_ROOT) for n in (2, 3)}
    assert {size: job.succeed() for size, job in jobs.items()} == {2: summary(2), 3: summary(3)}


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_two_jobs_at_once_under_mpich_through_a_wrapper(lab):
    mpiexec, wrapper = environment("mpich", "mpich") / "mpiexec", ["sh", "-c", '"$@"; true', "-"]
    jobs = {size: lab.start([mpiexec, "-n", size, *wrapper, *STATISTICS]) for size in (2, 3)}
    assert {size: job.succeed() for size, job in jobs.items()} == {2: summary(2), 3: summary(3)}


def test_the_variables_that_the_kubernetes_example_gives_its_pods(lab, network):
    """It stands in for a cluster: a namespace for each pod, with the name that the service would give pod 0."""
    variables = dict(
        re.findall(r'\{name: ([A-Z_]+), value: "?([^"}]+)', (EXAMPLES / "kubernetes-job.yaml").read_text())
    )
    pods = [network.host(f"statistics-{index}") for index in range(int(variables["WORLD_SIZE"]))]
    for pod in pods:
        pod.set_hosts_file(f"{pods[0].address} statistics-0.statistics")
    ranks = [
        lab.start(STATISTICS, prefix=pod.prefix, JOB_COMPLETION_INDEX=i, **variables) for i, pod in enumerate(pods)
    ]
    assert [rank.succeed() for rank in ranks] == [summary(4), "", "", ""]


@pytest.mark.parametrize("launcher", ["slurm", "sagemaker", "xrt"])
def test_the_variables_of_other_launchers_on_two_hosts(lab, network, launcher):
    hosts = [network.host("gpu08"), network.host("gpu09")]
    for host in hosts:
        host.set_hosts_file(f"{hosts[0].address} gpu08")

    def variables(rank):
        return {
            "slurm": {
                "SLURM_PROCID": rank,
                "SLURM_STEP_NUM_TASKS": 2,
                "SLURM_STEP_NODELIST": "gpu[08-09]",
                "SLURM_JOB_ID": 7,
            },
            "sagemaker": {"SM_HOSTS": '["gpu08", "gpu09"]', "SM_CURRENT_HOST": hosts[rank].name},
            "xrt": {"XRT_SHARD_ORDINAL": rank, "XRT_SHARD_WORLD_SIZE": 2, "XRT_MESH_SERVICE_ADDRESS": "gpu08:8477"},
        }[launcher]

    ranks = [lab.start(STATISTICS, prefix=host.prefix, **variables(rank)) for rank, host in enumerate(hosts)]
    assert [rank.succeed() for rank in ranks] == [summary(2), ""]


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_ray_actors(lab, network):
    python, host = environment("ray", "ray") / "python", network.host()
    master = lab.master(prefix=host.prefix)
    job = lab.start([python, EXAMPLES / "ray_actors.py", master.address], prefix=host.prefix, RAY_USAGE_STATS_ENABLED=0)
    assert job.succeed(300).splitlines()[-1] == "1.0 1.0 1.0"

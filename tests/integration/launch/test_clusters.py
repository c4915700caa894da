"""The examples, under the launchers of clusters."""

import re
import sys
import types

import pytest

import meshkit

import slurm
from environments import environment
from harness import BIN, ROOT, free_port, heavy

EXAMPLES = ROOT / "examples"
STATISTICS = [sys.executable, EXAMPLES / "shard_statistics.py"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def summary(size):
    return f"{size} ranks, 1,000,000 numbers, mean 499999.5\n"


@pytest.mark.heavy
def test_two_jobs_at_once_under_open_mpi(lab):
    jobs = {n: lab.start([BIN / "mpiexec", "--oversubscribe", "-n", n, *STATISTICS], **AS_ROOT) for n in (2, 3)}
    assert {size: job.succeed() for size, job in jobs.items()} == {2: summary(2), 3: summary(3)}


@pytest.mark.heavy
def test_jobs_follow_each_other_at_once_on_one_port(lab):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **AS_ROOT}
    for size in (2, 3, 2):
        assert lab.start([BIN / "mpiexec", "--oversubscribe", "-n", size, *STATISTICS], **place).succeed() == summary(
            size
        )


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("options", [[], ["-pmi-port"]])
def test_two_jobs_at_once_under_mpich_through_a_wrapper(lab, options):
    mpiexec, wrapper = environment("mpich", "mpich") / "mpiexec", ["sh", "-c", '"$@"; true', "-"]
    jobs = {size: lab.start([mpiexec, *options, "-n", size, *wrapper, *STATISTICS]) for size in (2, 3)}
    assert {size: job.succeed() for size, job in jobs.items()} == {2: summary(2), 3: summary(3)}


@pytest.mark.heavy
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


@pytest.mark.parametrize("launcher", ["slurm", *heavy("xrt", "sagemaker", "leader-worker-set", "aws-batch")])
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
            "leader-worker-set": {"LWS_WORKER_INDEX": rank, "LWS_GROUP_SIZE": 2, "LWS_LEADER_ADDRESS": "gpu08"},
            "aws-batch": {
                "AWS_BATCH_JOB_ID": f"d81f#{rank}",
                "AWS_BATCH_JOB_NODE_INDEX": rank,
                "AWS_BATCH_JOB_NUM_NODES": 2,
                "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1,
                "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": None if rank == 1 else hosts[1].address,
            },
        }[launcher]

    ranks = [lab.start(STATISTICS, prefix=host.prefix, **variables(rank)) for rank, host in enumerate(hosts)]
    assert [rank.succeed() for rank in ranks] == [summary(2), ""]


def test_a_tpu_pod_whose_ordinal_0_is_on_its_second_host(lab, network):
    """With no TPU at hand, a stand-in answers for torch_xla's runtime. Nothing names a master."""
    hosts, ordinals = [network.host(), network.host()], [3, 2, 0, 1]
    listed = ",".join(f"{host.address}:{port}" for host in hosts for port in (8476, 8477))

    def work(task):
        answers = {"global_ordinal": ordinals[task], "local_ordinal": task % 2, "addressable_device_count": 1}
        answers |= {"global_device_count": 4, "local_device_count": 2, "process_count": 4}
        answers |= {"_xla_runtime_is_initialized": True, "_xla_get_replication_devices_count": 4}
        runtime = types.SimpleNamespace(**{name: (lambda value=value: value) for name, value in answers.items()})
        sys.modules.update({"torch_xla": types.SimpleNamespace(_XLAC=runtime), "torch_xla.runtime": runtime})
        return meshkit.rank(), meshkit.all_gather(task)

    ranks = [
        lab.call(work, task, prefix=hosts[task // 2].prefix, TPU_PROCESS_ADDRESSES=listed, CLOUD_TPU_TASK_ID=task)
        for task in range(4)
    ]
    assert [rank.value() for rank in ranks] == [(ordinal, [2, 3, 1, 0]) for ordinal in ordinals]


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.skipif(bool(slurm.missing_programs()), reason="Slurm and munge are not installed")
def test_slurm_steps_whose_first_listed_node_does_not_hold_rank_0(lab, network):
    script = lab.script("""
        import socket, meshkit
        places = meshkit.all_gather(f"{socket.gethostname()}:{meshkit.local_rank()}/{meshkit.local_world_size()}")
        meshkit.rank() or print(*places)
    """)
    cluster, task = slurm.Slurm(lab, network, ["n1", "n2", "n3"]), [sys.executable, script]
    for step, places in [
        (["-N2", "-n4", "-w", "n1,n2", "--ntasks-per-node=2", *task], "n1:0/2 n1:1/2 n2:0/2 n2:1/2"),
        (["-n4", "-m", "arbitrary", "-w", "n3,n1,n3,n3", *task], "n3:0/3 n1:0/1 n3:1/3 n3:2/3"),
        (["-w", "n3", "-n3", *task, ":", "-w", "n1", "-n1", *task], "n3:0/3 n3:1/3 n3:2/3 n1:0/1"),
    ]:
        assert cluster.start(["srun", *step]).succeed(120) == places + "\n"


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_ray_actors(lab, network):
    python, host = environment("ray", "ray") / "python", network.host()
    master = lab.master(prefix=host.prefix)
    job = lab.start([python, EXAMPLES / "ray_actors.py", master.address], prefix=host.prefix, RAY_USAGE_STATS_ENABLED=0)
    assert job.succeed(300).splitlines()[-1] == "1.0 1.0 1.0"

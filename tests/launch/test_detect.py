import socket
from contextlib import nullcontext

import pytest

import meshkit
from meshkit.launch.detect import detect
from meshkit.launch.identity import identity_of
from meshkit.launch.launchers import OTHERS, TORCHRUN, first_slurm_host
from meshkit.launch.locate import derived_port
from meshkit.process import forks
from meshkit.settings import Settings

SRUN = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x3),1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2"


def launch_in(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("=", 1))
    return detect(Settings.load({}))


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", (1, 4, 1, 2)),
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 MESHKIT_RANK=0 MESHKIT_WORLD_SIZE=2", (0, 2, None, None)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2, 1, None)),
        (SRUN, (4, 7, 0, 2)),
        (f"{SRUN} WORLD_SIZE=7", (4, 7, 0, 2)),
        (f"{SRUN} PMI_RANK=4 PMI_SIZE=7", (4, 7, 0, 2)),
        (f"{SRUN} {OPEN_MPI}", (2, 4, 0, 2)),
        (f"{SRUN} {OPEN_MPI} RANK=9 WORLD_SIZE=16", (9, 16, None, None)),
        ("PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3", (1, 3, 1, 3)),
        ("HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2", (3, 4, 1, 2)),
        ("XRT_SHARD_ORDINAL=5 XRT_SHARD_WORLD_SIZE=8 XRT_SHARD_LOCAL_ORDINAL=5", (5, 8, 5, None)),
        ("DMLC_NUM_WORKER=2 DMLC_PS_ROOT_URI=head DMLC_PS_ROOT_PORT=9000", (None, 2, None, None)),
        (f"{SRUN} DMLC_NUM_WORKER=2 DMLC_PS_ROOT_URI=head DMLC_PS_ROOT_PORT=9000", (None, 2, None, None)),
        ("JOB_COMPLETION_INDEX=2 MESHKIT_WORLD_SIZE=3", (2, 3, None, None)),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2', (1, 2, 0, 1)),
        ("MESHKIT_MASTER=head MESHKIT_WORLD_SIZE=3", (None, 3, None, None)),
        *(
            (alone, (0, 1, 0, 1))
            for alone in ("", "LOCAL_RANK=-1 RANK=-1", "WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4")
        ),
        ("RANK=3 WORLD_SIZE=4 MESHKIT_WORLD_SIZE=1", (0, 1, 0, 1)),
    ],
)
def test_the_innermost_launcher_wins(monkeypatch, variables, wanted):
    launch = launch_in(monkeypatch, variables)
    assert (launch.rank, launch.world_size, launch.local_rank, launch.local_world_size) == wanted


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("LOCAL_RANK=1", "RANK is not"),
        ("JOB_COMPLETION_INDEX=0", "WORLD_SIZE is not"),
        ("DMLC_NUM_WORKER=2", "DMLC_PS_ROOT_URI is not"),
        ("MESHKIT_MASTER=head", "MESHKIT_WORLD_SIZE is not"),
        ("RANK=2 WORLD_SIZE=2", "no rank 2 in a world of 2"),
        ("RANK=one WORLD_SIZE=2", "RANK='one'"),
        ("RANK=1 WORLD_SIZE=2", "Set MASTER_ADDR and MASTER_PORT"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", "MASTER_PORT is not set"),
        ("RANK=1 WORLD_SIZE=2 MESHKIT_INTERFACE=nope0", "interface='nope0' selects no address"),
    ],
)
def test_a_half_set_environment_is_never_a_world_of_one(monkeypatch, variables, words):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(meshkit.ConfigError, match=words):
        meshkit.barrier()


def test_a_world_of_one_is_not_cached_and_rank_queries_do_not_join(monkeypatch):
    assert (meshkit.mesh_reduce("alone", 2, sum), meshkit.rank(), meshkit.world_size()) == (2, 0, 1)
    launch_in(monkeypatch, "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2")
    assert (meshkit.rank(), meshkit.world_size(), meshkit.local_rank(), meshkit.local_world_size()) == (3, 4, 1, 2)
    meshkit.shutdown()


def test_the_keywords_of_init_hold_in_a_world_of_one():
    meshkit.init(max_payload_size=100)
    with pytest.raises(meshkit.PayloadError):
        meshkit.all_gather(b"x" * 200)
    meshkit.shutdown()
    assert meshkit.all_gather(b"x" * 200) == [b"x" * 200]


def test_torchruns_none_names_no_job(monkeypatch):
    variables = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1234 MESHKIT_MASTER=head TORCHELASTIC_RUN_ID="
    assert launch_in(monkeypatch, variables + "none").job == "head:1234"
    assert launch_in(monkeypatch, variables + "run7").job == "run7@head:1234"


@pytest.mark.parametrize(
    ("nodes", "first"), [("a[009-11]x,b[1,4-5]", "a009x"), ("n1,n2", "n1"), ("r[1,3]n[2-4]", "r1n2")]
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_slurm_host(nodes) == first


def test_a_derived_port_keeps_clear_of_torchs_and_of_its_neighbours_derived_ports():
    assert all(abs(derived_port(port) - port) > 64 for port in range(1, 65536))
    assert len({derived_port(port) for port in range(29000, 31000)}) == 2000


@pytest.mark.parametrize(
    ("node", "wanted"),
    [
        ("SLURM_PROCID=0 SLURMD_NODENAME=n3 SLURM_NODEID=0 SLURM_LOCALID=0 SLURM_GTIDS=0,2,3", (3, False)),
        ("SLURM_PROCID=1 SLURMD_NODENAME=n1 SLURM_NODEID=1 SLURM_LOCALID=0 SLURM_GTIDS=1", (1, True)),
    ],
)
def test_slurms_first_node_need_not_hold_rank_0(monkeypatch, node, wanted):
    step = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[1,3] SLURM_STEP_TASKS_PER_NODE=1,3"
    launch = launch_in(monkeypatch, f"{step} {node}")
    assert (launch.host, launch.local_world_size, launch.starts_master) == ("n1", *wanted)


def test_the_main_node_of_aws_batch_may_have_any_index(monkeypatch):
    job = "AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_MAIN_NODE_INDEX=1"
    main = launch_in(monkeypatch, f"{job} AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_ID=j#1")
    address = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=10.0.0.9"
    child = launch_in(monkeypatch, f"{address} AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_ID=j#0")
    assert (main.starts_master, child.starts_master, child.host, child.job) == (True, False, "10.0.0.9", main.job)


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ("PMIX_RANK=1", "PMIX_RANK is set"),
        ('TF_CONFIG={"cluster":{"worker":["a:1","b:1"]}}', "TF_CONFIG lists several tasks"),
        ("TPU_WORKER_HOSTNAMES=a,b", "one host of a TPU pod"),
        ('TF_CONFIG={"cluster":{"worker":["a:1"]}}', None),
        ("ALPS_APP_PE=0", "ALPS_APP_PE is set"),
        ("NODE_RANK=1", "not the first node"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE counts several"),
        ("TF_CONFIG=[", None),
        ("PMIX_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7", None),
        ("PMIX_RANK=1 MESHKIT_WORLD_SIZE=1", None),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", None),
    ],
)
def test_a_process_that_may_have_siblings_knows_its_rank_but_makes_no_call(monkeypatch, caplog, variables, sign):
    launch_in(monkeypatch, variables)
    assert (meshkit.rank(), meshkit.world_size()) == (0, 1)
    for call in (meshkit.barrier, meshkit.init, meshkit.connect, lambda: next(meshkit.steps({}))):
        with pytest.raises(meshkit.ConfigError, match=f"{sign}.*MESHKIT_WORLD_SIZE=1") if sign else nullcontext():
            call()
        meshkit.shutdown()
    assert caplog.messages == []


def test_a_child_can_tell_every_launchers_variables():
    names = {name for launcher in [TORCHRUN, *OTHERS] for name in (launcher.rank, launcher.world_size) if name}
    assert [name for name in names if not forks.RANK_VARIABLE.fullmatch(name)] == []


def identity(variables, host="a"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: host)
        launch = launch_in(patch, f"MESHKIT_MASTER=head {variables}")
        return identity_of(launch, Settings.load({}), None)


BY_HAND = "RANK={rank} WORLD_SIZE=2 MASTER_ADDR={launch} MASTER_PORT=29500"
ONE_HOST = "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_ADDR=node MASTER_PORT=29500"


@pytest.mark.parametrize("name", ["", "MESHKIT_JOB=training"])
@pytest.mark.parametrize(
    "variables",
    [
        BY_HAND,
        BY_HAND.replace("{launch}", "head") + " TORCHELASTIC_RUN_ID={launch}",
        "RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=run MASTER_ADDR=host{rank} MASTER_PORT=1 _MESHKIT_ROUND={launch}",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE={launch}",
        "MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE=2 MPIRUN_ID={launch}",
        "HOROVOD_RANK={rank} HOROVOD_SIZE=2 HOROVOD_GLOO_RENDEZVOUS_PORT=7 HOROVOD_GLOO_RENDEZVOUS_ADDR={launch}",
        "XRT_SHARD_ORDINAL={rank} XRT_SHARD_WORLD_SIZE=2 XRT_MESH_SERVICE_ADDRESS={launch}:7",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID={launch}",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST={launch}[1-2]",
        "FLUX_TASK_RANK={rank} FLUX_JOB_SIZE=2 FLUX_JOB_ID={launch}",
        "JSM_NAMESPACE_RANK={rank} JSM_NAMESPACE_SIZE=2 PMIX_NAMESPACE={launch}",
        "PALS_RANKID={rank} PMI_SIZE=2 PALS_APID={launch}",
        "JOB_COMPLETION_INDEX={rank} WORLD_SIZE=2 MASTER_ADDR={launch} MASTER_PORT=29500",
        "LWS_WORKER_INDEX={rank} LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS={launch}",
        "AWS_BATCH_JOB_NODE_INDEX={rank} AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_ID={launch}#{rank}",
        'SM_HOSTS=["algo-0","algo-1"] SM_CURRENT_HOST=algo-{rank} TRAINING_JOB_NAME={launch}',
    ],
)
def test_the_ranks_of_a_launch_have_one_identity_and_another_launch_has_another(variables, name):
    first, second = (
        {identity(f"{name} {variables.format(rank=rank, launch=launch)}", f"host{rank}") for rank in range(2)}
        for launch in ("x", "y")
    )
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


@pytest.mark.parametrize("variables", [ONE_HOST, BY_HAND.replace("{launch}", "localhost")])
def test_launches_that_differ_only_in_their_host_have_two_identities(variables):
    first, second = ({identity(variables.format(rank=rank), host) for rank in range(2)} for host in "ab")
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


@pytest.mark.parametrize(
    "variables",
    [
        "MESHKIT_WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500",
        "PMI_RANK=0 PMI_SIZE=2",
        'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-1',
    ],
)
def test_ranks_that_nothing_tells_apart_need_a_name_on_a_master_across_the_network(variables):
    with pytest.raises(meshkit.ConfigError, match=r"could mix.*MESHKIT_JOB"):
        identity(variables)
    identity(f"{variables} MESHKIT_JOB=mine"), identity(f"{variables} MESHKIT_MASTER=localhost")


def test_a_launch_that_is_smaller_than_its_named_job_is_a_part_of_it_and_claims_no_rank(monkeypatch):
    variables = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7 MESHKIT_JOB=training MESHKIT_WORLD_SIZE=8"
    assert (identity(variables), launch_in(monkeypatch, f"{variables} MESHKIT_MASTER=head").rank) == ("", None)

import pytest

import meshkit
from meshkit.launch import signs
from meshkit.launch.detect import detect
from meshkit.launch.launchers import first_slurm_host
from meshkit.launch.locate import derived_port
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
        ("TF_CONFIG=[", None),
        ("PMIX_RANK=1 MESHKIT_WORLD_SIZE=1", None),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", None),
    ],
)
def test_a_sign_of_siblings_draws_one_warning(monkeypatch, caplog, variables, sign):
    signs._warn_once.cache_clear()
    launch_in(monkeypatch, variables)
    assert [meshkit.all_reduce(1), meshkit.all_reduce(1), meshkit.world_size()] == [1, 1, 1]
    meshkit.shutdown()
    assert [sign in message for message in caplog.messages] == [True] * bool(sign)

import math
from datetime import timedelta

import pytest

import meshkit
from meshkit.addresses import DEFAULT_PORT, Address
from meshkit.launch.detect import detect, first_slurm_host
from meshkit.launch.locate import derived_port
from meshkit.settings import Settings
from meshkit.text import format_duration


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        *(("max_message_size", text, 64 << 20) for text in ("64MiB", "64 mb", " '64M' ", "67108864", "67_108_864")),
        ("max_payload_size", "1.5 GB", 3 << 29),
        *(("timeout", text, 90) for text in ("90", "90s", "1.5m", '"90 seconds"', "90000ms", "9e1")),
        *(("timeout", text, math.inf) for text in ("", "  ", "''", "none", "inf")),
        *(("use_proxy", text, True) for text in ("True", "on", "1", "YES\r\n")),
        *(("check_tags", text, False) for text in ("False", "off", "0")),
        *(("master", text, Address("host", 1)) for text in ("host:1", "tcp://host:1/", "dns:///host:1", " host:1 ")),
        ("master", "[::1]:1", Address("::1", 1)),
        *(("master", text, Address("fd00::2", DEFAULT_PORT)) for text in ("fd00::2", "[fd00::2]")),
        ("master", "my_pod.svc.local.", Address("my_pod.svc.local.", DEFAULT_PORT)),
        ("transport", "TCP", "tcp"),
        *(("port_range", text, range(4000, 4011)) for text in ("4000-4010", "4000:4010", "4000 - 4010")),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, name, text, wanted):
    assert getattr(Settings.load({name: text}), name) == wanted
    monkeypatch.setenv(f"MESHKIT_{name.upper()}", text)
    assert getattr(Settings.load({}), name) == wanted


def test_python_values_serve_too_and_beat_variables(monkeypatch):
    monkeypatch.setenv("MESHKIT_CHECK_TAGS", "on")
    monkeypatch.setenv("MESHKIT_RANK", "3")
    given = {
        "check_tags": False,
        "rank": 0,
        "timeout": timedelta(minutes=1),
        "port_range": (10, 12),
        "stall_warning": 1e-5,
    }
    settings = Settings.load(given)
    assert [getattr(settings, name) for name in given] == [False, 0, 60, range(10, 13), 1e-5]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("max_message_size", text) for text in ("lots", "63KiB", "2GiB", "-1", "1,5 MB")),
        *(("timeout", text) for text in ("0", "-1", "5 fortnights", "nan")),
        *(("master", text) for text in ("host:", "host:70000", "two words:1", "a:b:c", ":1")),
        *(("world_size", text) for text in ("0", "1048577", "2.5")),
        ("liveness_timeout", "10ms"),
        ("allow_pickle", "maybe"),
        ("transport", "udp"),
        ("port_range", "20-10"),
        ("tls_ca", "/no/such/file"),
    ],
)
def test_a_bad_value_is_named(monkeypatch, name, text):
    with pytest.raises(meshkit.ConfigError, match=f"^{name}='.*expected"):
        meshkit.init(**{name: text})
    monkeypatch.setenv(f"MESHKIT_{name.upper()}", text)
    with pytest.raises(meshkit.ConfigError, match=f"^MESHKIT_{name.upper()}='.*expected"):
        meshkit.barrier()


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(meshkit.ConfigError, match="did you mean liveness_timeout"):
        meshkit.init(livenes_timeout=3)


def test_a_token_is_never_shown():
    assert "hunter2" not in repr(Settings.load({"token": "hunter2"}))
    with pytest.raises(meshkit.ConfigError) as caught:
        Settings.load({"token": "hunter2" * 500})
    assert "hunter2" not in str(caught.value)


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


def test_times_are_shown_without_an_exponent():
    seconds = [4e-5, 0.0012, 0.05, 0.0997, 9.97, 119.9, 840, 9000]
    assert " ".join(map(format_duration, seconds)) == "40 us 1.2 ms 50 ms 0.1 s 10 s 120 s 14 min 2.5 h"

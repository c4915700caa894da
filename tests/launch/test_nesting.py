"""Launchers inside launchers: a process gets the innermost one's rank or a ConfigError, and never another rank."""

import itertools
import json
import os
import sys
from types import SimpleNamespace

import pytest

import meshkit
from meshkit.launch.detect import detect
from meshkit.process import procfs
from meshkit.settings import Settings


def pair(rank, size, **more):
    return lambda number, count: {rank: number, size: count, **more}


def with_prefix(prefix):
    return lambda rank, size: {f"{prefix}_RANK": rank, f"{prefix}_SIZE": size, f"{prefix}_LOCAL_RANK": rank}


def sagemaker(rank, size):
    return {"SM_HOSTS": json.dumps([f"algo-{host}" for host in range(size)]), "SM_CURRENT_HOST": f"algo-{rank}"}


def lightning(rank, size):
    return {"LOCAL_RANK": rank, "NODE_RANK": 0, "WORLD_SIZE": size}


PLATFORMS = {
    "pod": pair("RANK", "WORLD_SIZE"),
    "indexed job": pair("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
    "LeaderWorkerSet": pair("LWS_WORKER_INDEX", "LWS_GROUP_SIZE"),
    "AWS Batch": pair("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    "SageMaker": sagemaker,
}
SCHEDULERS = {
    "srun": pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "Flux": pair("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    "jsrun": with_prefix("JSM_NAMESPACE"),
    "PALS": lambda rank, size: {"PALS_RANKID": rank, "PMI_RANK": rank, "PMI_SIZE": size},
}
MPIS = {
    "Open MPI": with_prefix("OMPI_COMM_WORLD"),
    "MPICH": lambda rank, size: {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank},
    "MVAPICH 2": with_prefix("MV2_COMM_WORLD"),
    "MVAPICH 3": with_prefix("MVP_COMM_WORLD"),
}
LOCAL = {
    "horovodrun": with_prefix("HOROVOD"),
    "XRT": pair("XRT_SHARD_ORDINAL", "XRT_SHARD_WORLD_SIZE"),
    "torchrun": pair("RANK", "WORLD_SIZE", TORCHELASTIC_RUN_ID="run"),
    "by hand": pair("RANK", "WORLD_SIZE"),
}
ALL = PLATFORMS | SCHEDULERS | MPIS | LOCAL
OUTER_BY_INNER = [
    *itertools.product(PLATFORMS, SCHEDULERS | MPIS | LOCAL),
    *itertools.product(SCHEDULERS, MPIS | LOCAL),
    *itertools.product(MPIS, LOCAL),
]


@pytest.fixture
def place(monkeypatch):
    """The rank and size of a process to which each of its ancestors, from the top, has added variables."""

    def place(*added, by_the_script=(), torch=None):
        lineage = list(itertools.accumulate(({k: str(v) for k, v in each.items()} for each in added), dict.__or__))
        monkeypatch.setattr(procfs, "initial_environments", lambda: lineage[::-1])
        monkeypatch.setattr(os, "environ", lineage[-1] | {k: str(v) for k, v in dict(by_the_script).items()})
        module = torch and SimpleNamespace(
            is_initialized=lambda: True, get_rank=lambda: torch[0], get_world_size=lambda: torch[1]
        )
        monkeypatch.setitem(sys.modules, "torch.distributed", module)
        launch = detect(Settings.load({}))
        return launch.rank, launch.world_size

    return place


@pytest.mark.parametrize("name", ALL)
def test_each_launcher_alone(place, name):
    assert [place(ALL[name](rank, 3)) for rank in range(3)] == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize(("outer", "inner"), OUTER_BY_INNER)
def test_the_inner_launcher_is_right(place, outer, inner):
    for hosts, each in itertools.product((1, 2), (2, 3)):
        for rank in range(hosts * each):
            layers = ALL[outer](rank // each, hosts), ALL[inner](rank, hosts * each)
            assert place(*layers) == (rank, hosts * each)
            try:  # the inner launcher has copied all variables to another host, so their ages say nothing
                assert place(ALL[outer](0, hosts) | layers[1]) == (rank, hosts * each)
            except meshkit.ConfigError as error:
                assert outer == "pod" and inner in SCHEDULERS, error


@pytest.mark.parametrize(("outer", "inner"), OUTER_BY_INNER)
def test_a_size_of_one_hides_no_larger_one(place, outer, inner):
    layers = ALL[outer](1, 2), ALL[inner](0, 1)
    if layers[0].keys() & layers[1].keys():
        return  # the inner one has overwritten the outer one's
    if inner == "torchrun":  # one job for each of the outer ranks may be meant
        with pytest.raises(meshkit.ConfigError, match="one source says RANK=0, WORLD_SIZE=1, and another"):
            place(*layers)
    else:
        assert place(*layers) == (1, 2)


@pytest.mark.parametrize("outer", ALL)
@pytest.mark.parametrize("hosts", [1, 2])
def test_an_initialised_torch_is_right(place, outer, hosts):
    for rank in range(hosts * 2):
        assert place(ALL[outer](rank // 2, hosts), torch=(rank, hosts * 2)) == (rank, hosts * 2)


@pytest.mark.parametrize("outer", ALL)
def test_meshkits_own_settings_beat_all(place, outer):
    own = {"MESHKIT_RANK": 4, "MESHKIT_WORLD_SIZE": 5}
    assert place(own | ALL["pod"](0, 9), ALL[outer](1, 2), torch=(2, 3)) == (4, 5)


@pytest.mark.parametrize("outer", ["pod", "srun", "Open MPI"])
def test_lightning_under_a_launcher_that_counts_nodes(place, outer):
    def of(node, local, **torch):
        own = lightning(local, 4) | {"NODE_RANK": node}
        if local:
            return place(ALL[outer](node, 2), own, **torch)
        return place(ALL[outer](node, 2), by_the_script=own, **torch)

    assert [of(0, 0), of(0, 1)] == [(0, 4), (1, 4)]
    for local in range(2):
        with pytest.raises(meshkit.ConfigError, match=r"Call meshkit once fit\(\) has set that up"):
            of(1, local)
        assert of(1, local, torch=(2 + local, 4)) == (2 + local, 4)


def test_what_is_unclear_names_both_sources(place):
    with pytest.raises(meshkit.ConfigError, match=r"RANK=0, WORLD_SIZE=2, and another SLURM_PROCID=1, SLURM_STEP"):
        place(ALL["pod"](0, 2) | ALL["srun"](1, 2))
    with pytest.raises(meshkit.ConfigError, match=r"torch.distributed's rank 0 of 2, and another RANK=1, WORLD_SIZE=2"):
        place(ALL["torchrun"](1, 2), torch=(0, 2))


@pytest.mark.parametrize("outer", [{}, ALL["srun"](0, 1), ALL["srun"](0, 2)])
def test_a_launcher_that_gives_no_size_is_not_passed_over(place, outer):
    with pytest.raises(meshkit.ConfigError, match=r"PALS_RANKID=1.*MESHKIT_WORLD_SIZE"):
        place(outer, {"PALS_RANKID": 1})
    assert place(outer, {"PALS_RANKID": 1, "MESHKIT_WORLD_SIZE": 4}) == (1, 4)

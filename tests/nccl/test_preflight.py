"""Preflight and routing as pure functions, and the binding against the real libnccl, which needs no driver to load."""

import ctypes
import re

import pytest

from meshkit.nccl import binding, preflight, routing
from meshkit.nccl.routing import Detour, Offer

import gpus


def cluster(**changes):
    """Two hosts with two GPUs each. A change is a list of each rank's value."""
    facts = [
        preflight.Facts(host, host, gpu, f"{host}-{gpu}", (2, 28, 9), 13000, ["eth0", "lo"], 1 << 30, {})
        for host in ("node-a", "node-b")
        for gpu in (0, 1)
    ]
    return [own._replace(**{name: values[rank] for name, values in changes.items()}) for rank, own in enumerate(facts)]


def everywhere(**settings):
    return [settings] * 4


SHARED = {"gpu": [0, 0, 0, 1], "gpu_uuid": "aabc"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gpu_uuid": "abab"},  # the same on another host
        {**SHARED, "machine": "1234"},  # NCCL_HOSTID
        {**SHARED, "nccl": [(2, 30, 7)] * 4, "settings": everywhere(NCCL_MULTI_RANK_GPU_ENABLE="1")},
        {"settings": [{"NCCL_DEBUG": "INFO"}, {"NCCL_SOCKET_IFNAME": "eth"}, {"NCCL_SOCKET_IFNAME": "^docker"}, {}]},
        {"settings": everywhere(NCCL_ALGO="allreduce:Ring,tree;broadcast:^NVLS", NCCL_PROTO="^LL128")},
        {"free_shared_memory": [0] * 4, "settings": everywhere(NCCL_SHM_DISABLE="1")},
    ],
)
def test_a_sound_cluster_has_no_findings(changes):
    assert preflight.findings(cluster(**changes)) == []


@pytest.mark.parametrize(
    ("changes", "fatal", "ranks", "words"),
    [
        (
            SHARED,
            True,
            [0, 1],
            "ranks 0 and 1 both use GPU 0 on node-a: call torch.cuda.set_device(meshkit.local_rank())",
        ),
        ({"nccl": [(2, 28, 9)] * 3 + [(2, 28, 3)]}, True, [3], "2.28.9 on ranks 0-2; 2.28.3 on rank 3"),
        ({"nccl": [(2, 14, 3)] * 4}, True, [], "cannot be aborted"),
        ({"nccl": [(2, 21, 5)] * 4}, False, [], "may hang when it is aborted"),
        ({"driver": [13000, 13000, 13000, 12040]}, False, [3], "CUDA 12.4 on rank 3"),
        ({"settings": everywhere(NCCL_SOCKET_IFNAME="=eth")}, True, [0, 1, 2, 3], "leaves no interface among eth0, lo"),
        ({"interfaces": [["eth0"]] * 2 + [["lo"]] * 2}, True, [2, 3], "no interface that reaches other hosts"),
        ({"settings": everywhere(NCCL_COMM_BLOCKING="1")}, True, [0, 1, 2, 3], "unset it"),
        ({"settings": [{}, {}, {}, {"NCCL_PROTO": "LL"}]}, True, [3], "NCCL_PROTO differs (unset on ranks 0-2; LL on"),
        ({"settings": [{}, {"NCCL_P2P_LEVEL": "\x1b"}, {}, {}]}, False, [1], r"\x1b on rank 1"),
        ({"settings": everywhere(NCCL_ALGO="rnig")}, False, [], "NCCL_ALGO names 'rnig'"),
        ({"free_shared_memory": [1 << 30] * 2 + [64 << 20] * 2}, False, [2, 3], "64 MiB free on node-b"),
    ],
)
def test_a_finding_names_the_ranks_and_the_cure(changes, fatal, ranks, words):
    (finding,) = preflight.findings(cluster(**changes))
    assert (finding.fatal, finding.ranks, words in finding.text) == (fatal, ranks, True), finding.text


def test_nccls_settings_come_from_its_file_too(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("# NCCL_NET=IB\nNCCL_ALGO=Tree\r\nNCCL_HOSTID=from-file\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setenv("NCCL_HOSTID", "from-variable")
    facts = preflight.own_facts(0, "uuid", (2, 28, 9))
    assert (facts.machine, facts.settings["NCCL_ALGO"], "NCCL_NET" in facts.settings) == (
        "from-variable",
        "Tree",
        False,
    )
    assert "lo" in facts.interfaces


def test_routing():
    assert [routing.wants_nccl(setting, 4) for setting in ("auto", "on", "off")] == [False, True, False]
    assert [routing.wants_nccl(setting, 1 << 20) for setting in ("auto", "on", "off")] == [True, True, False]
    sound = Offer(b"same", 0, None, False)
    assert routing.detour([sound, sound._replace(gpu=1)], may_differ=False) is None
    assert routing.detour([sound, sound._replace(fingerprint=b"other")], may_differ=False) == Detour()
    assert routing.detour([sound, None], may_differ=True) == Detour()
    assert routing.detour([sound, None], may_differ=False).ranks == [1]
    assert routing.detour([sound, sound._replace(obstacle="no library")], False) == Detour("on rank 1, no library", [1])


def test_the_constants_are_the_headers():
    header = gpus.from_nvidias_wheel("nccl.h").read_text()
    values = {name.lower(): int(number) for name, number in re.findall(r"\bnccl(\w+)\s*=\s*(\d+)", header)}
    ours = {**binding.DataType.__members__, **binding.RedOp.__members__}
    ours |= {"avg": ours.pop("mean"), "success": binding.SUCCESS, "inprogress": binding.IN_PROGRESS}
    assert {name: values[name] for name in ours} == ours


def test_the_binding_against_the_real_library(lab):
    def work():
        with pytest.raises(binding.NcclError, match="torch has loaded no libnccl"):
            binding.torchs_library()
        ctypes.CDLL(gpus.from_nvidias_wheel("libnccl.so.2"))  # as a CUDA build of torch does
        library = binding.torchs_library()
        ids = [library.unique_id(), library.unique_id()]
        with pytest.raises(binding.NcclError) as caught:
            library.start_communicator(ids[0], 0, 1)
        return library.version(), ids, str(caught.value)

    version, ids, error = lab.call(work, NCCL_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="").value()
    assert (version, list(map(len, ids)), ids[0] != ids[1]) == ((2, 30, 7), [128, 128], True)
    assert re.match("ncclCommInitRankConfig reports: unhandled cuda error.*NCCL's last message: .*(?i:cuda)", error), (
        error
    )

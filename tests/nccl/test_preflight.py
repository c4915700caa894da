"""Preflight and routing as pure functions, and the binding against the real libnccl, which needs no driver to load."""

import ctypes
import os
import re
import subprocess

import pytest

from meshkit.nccl import binding, preflight, rank_info, routing
from meshkit.nccl.routing import Fallback, Proposal

import gpus


def cluster(**changes):
    """Two hosts with two GPUs each. A change is a list of each rank's value."""
    sound = [
        rank_info.RankInfo(
            host, host, gpu, f"{host}-{gpu}", f"bus {gpu}", (2, 28, 9), 13000, ["eth0", "lo"], 1 << 30, {}
        )
        for host in ("node-a", "node-b")
        for gpu in (0, 1)
    ]
    return [own._replace(**{name: values[rank] for name, values in changes.items()}) for rank, own in enumerate(sound)]


def everywhere(**settings):
    return [settings] * 4


SHARED = {"gpu": [0, 0, 0, 1], "gpu_uuid": "aabc", "gpu_bus": "aabc"}
SLICES = {"gpu_bus": "aabc"}
OLD = {"nccl": [(2, 26, 2)] * 4}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gpu_uuid": "abab"},  # the same on another host
        {**SHARED, "machine": "1234"},  # NCCL_HOSTID
        {**SHARED, "nccl": [(2, 30, 7)] * 4, "settings": everywhere(NCCL_MULTI_RANK_GPU_ENABLE="1")},
        {"settings": [{"NCCL_DEBUG": "INFO"}, {"NCCL_SOCKET_IFNAME": "eth"}, {"NCCL_SOCKET_IFNAME": "^docker"}, {}]},
        {"settings": everywhere(NCCL_ALGO="allreduce:Ring,tree;broadcast:^NVLS", NCCL_PROTO="^LL128")},
        {**SLICES, "nccl": [(2, 30, 7)] * 4},
        {"gpu_uuid": [""] * 4, "gpu_bus": [""] * 4},  # nothing tells
        {**OLD, "settings": everywhere(NCCL_COMM_BLOCKING="1")},
        {"settings": everywhere(NCCL_SOCKET_IFNAME="=ib0:1,eth0:2,")},
        {"settings": [{"NCCL_IB_DISABLE": "0"}, {}, {}, {}]},
        {"settings": [{"NCCL_P2P_DISABLE": "1"}] * 2 + [{}] * 2},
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
        ({"settings": everywhere(NCCL_SOCKET_IFNAME="=eth")}, True, [0, 1, 2, 3], "that are running (eth0, lo)"),
        ({**SHARED, "gpu_uuid": [""] * 4}, True, [0, 1], "ranks 0 and 1 both use GPU 0"),
        (SLICES, True, [0, 1], "both use MIG slices of the GPU at a on node-a: NCCL 2.28.9 takes them for one"),
        ({"settings": [{}, {}, {}, {"NCCL_NVLS_ENABLE": "0"}]}, True, [3], "NCCL_NVLS_ENABLE differs"),
        ({"settings": [{}, {}, {}, {"NCCL_SHM_DISABLE": "1"}]}, True, [3], "(unset on rank 2; 1 on rank 3)"),
        ({"interfaces": [["eth0"]] * 2 + [["lo"]] * 2}, True, [2, 3], "no interface that reaches other hosts"),
        ({**OLD, "settings": everywhere(NCCL_COMM_BLOCKING="0")}, True, [0, 1, 2, 3], "unset it"),
        ({"settings": [{}, {}, {}, {"NCCL_PROTO": "LL"}]}, True, [3], "NCCL_PROTO differs (unset on ranks 0-2; LL on"),
        ({"settings": [{}, {"NCCL_NET_GDR_LEVEL": "\x1b"}, {}, {}]}, False, [1], r"\x1b on rank 1"),
        ({"settings": everywhere(NCCL_ALGO="rnig")}, False, [], "NCCL_ALGO names 'rnig'"),
        ({"free_shared_memory": [1 << 30] * 2 + [64 << 20] * 2}, False, [2, 3], "64 MiB free on node-b"),
    ],
)
def test_a_finding_names_the_ranks_and_a_hint(changes, fatal, ranks, words):
    (finding,) = preflight.findings(cluster(**changes))
    assert (finding.fatal, finding.ranks, words in finding.text) == (fatal, ranks, True), finding.text


def test_nccls_settings_come_from_its_file_too(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("# NCCL_NET=IB\nNCCL_ALGO=Tree\r\nNCCL_HOSTID=from-file\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.setenv("NCCL_HOSTID", "from-variable")
    own = rank_info.own_info(0, object(), (2, 28, 9))  # the properties of an old torch
    assert (own.machine, own.settings["NCCL_ALGO"], "NCCL_NET" in own.settings) == ("from-variable", "Tree", False)
    assert (own.gpu_uuid, "lo" in own.interfaces) == ("", True)


def test_only_running_interfaces_of_the_chosen_family_count(lab, network):
    def work():
        def interfaces(family):
            os.environ["NCCL_SOCKET_FAMILY"] = family
            return rank_info.own_info(0, object(), (2, 28, 9)).interfaces

        for command in ("link add unplugged type veth peer name other", "address add 10.99.0.1/24 dev unplugged"):
            subprocess.run(["ip", *command.split()], check=True)
        subprocess.run(["ip", "link", "set", "unplugged", "up"], check=True)
        return interfaces("AF_INET"), interfaces("AF_INET6")

    four, six = lab.call(work, prefix=network.host("a").prefix).value()
    assert ("lo" in four, len(four), "unplugged" in four + six, "lo" in six) == (True, 2, False, False)


@pytest.mark.parametrize(
    ("version", "settings", "blocks"),
    [((2, 26, 5), {}, True), ((2, 27, 3), {}, False), ((2, 27, 3), {"NCCL_COMM_BLOCKING": "1"}, True)],
)
def test_the_mode_follows_from_the_version(version, settings, blocks):
    assert preflight.must_block(cluster()[0]._replace(nccl=version, settings=settings)) is blocks


def test_routing():
    assert [routing.wants_nccl(setting, 4) for setting in ("auto", "on", "off")] == [False, True, False]
    assert [routing.wants_nccl(setting, 1 << 20) for setting in ("auto", "on", "off")] == [True, True, False]
    sound = Proposal(b"same", 0, None, False)
    free, small = sound._replace(fingerprint=None), sound._replace(fingerprint=None, wants=False)
    assert routing.fallback([sound, sound._replace(gpu=1)]) is routing.fallback([small, free]) is None
    assert routing.fallback([sound, sound._replace(fingerprint=b"other")]) == Fallback()
    assert routing.fallback([free, None]) == routing.fallback([small, small]) == Fallback()
    assert routing.fallback([sound, None]).ranks == [1]
    assert routing.fallback([sound, sound._replace(obstacle="no library")]) == Fallback("on rank 1, no library", [1])


def test_the_constants_are_the_headers():
    header = gpus.from_nvidias_wheel("nccl.h").read_text()
    values = {name.lower(): int(number) for name, number in re.findall(r"\bnccl(\w+)\s*=\s*(\d+)", header)}
    ours = {**binding.DataType.__members__, **binding.RedOp.__members__}
    ours |= {"success": binding.SUCCESS, "inprogress": binding.IN_PROGRESS}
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


@pytest.mark.parametrize(
    ("loaded", "exports", "words"),
    [
        ("librccl.so.1", True, "2.30.7"),
        ("libtorch_cuda.so", True, "2.30.7"),
        ("libtorch_cuda.so", False, "put a libnccl.so.2 on LD_LIBRARY_PATH"),
    ],
)
@pytest.mark.heavy
def test_nccl_is_found_wherever_torch_keeps_it(lab, loaded, exports, words):
    """The libraries are stand-ins, under the names of ROCm's and of a torch that is linked with NCCL statically."""
    library = gpus.build_stand_in(lab.directory, loaded, *["-fvisibility=hidden"] * (not exports))

    def work():
        ctypes.CDLL(library)
        try:
            return ".".join(map(str, binding.torchs_library().version()))
        except binding.NcclError as error:
            return str(error)

    assert words in lab.call(work).value()

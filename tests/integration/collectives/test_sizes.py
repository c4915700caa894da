"""Any size, with default settings, in memory that the result accounts for."""

import zlib

import numpy as np
import pytest

import meshkit

from harness import heavy, peak_memory

MIB = 1 << 20


def pattern(size, rank):
    """No two ranks' bytes are alike, and no shift by a power of two leaves them alike."""
    return np.resize(np.random.default_rng(rank).integers(0, 256, 100_003, np.uint8), size)


@pytest.mark.parametrize(
    ("size", "each"),
    [(2, 5_602_816), *heavy((2, 13_266_904), (8, MIB), (2, 302_809_448), (4, 256 * MIB))],
)
def test_the_reported_sizes_pass_and_the_master_stays_small(lab, size, each):
    def work(rank):
        data = pattern(each, rank)
        return zlib.crc32(data), meshkit.mesh_reduce("predictions", data, lambda parts: list(map(zlib.crc32, parts)))

    lab.quick = False  # a forked master would seem smaller
    master = lab.master()
    results = lab.values(work, size, master=master)
    assert [received for _, received in results] == [[sent for sent, _ in results]] * size
    assert peak_memory(master.pid) < 100e6


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("size", "kind", "transport"),
    [(2**31 + 1, "bytes", "auto"), (2**32 + 1, "bytes", "tcp"), (2**32 + 1, "array", "auto")],
)
def test_past_every_32_bit_length(lab, size, kind, transport):
    def work(rank):
        data = b"" if rank else pattern(100_003, 0).tobytes() * (size // 100_003) + b"\7" * (size % 100_003)
        value = data if kind == "bytes" else np.frombuffer(data, "u1")
        return zlib.crc32(data), meshkit.mesh_reduce(
            "huge", value, lambda parts: [(len(p), zlib.crc32(p)) for p in parts]
        )

    (checksum, first), (_, second) = lab.values(work, 2, MESHKIT_TRANSPORT=transport, deadline=110)
    assert first == second == [(size, checksum), (0, 0)]


def test_both_ends_keep_under_the_smallest_message_limit(pool):
    def check(group):
        return [zlib.crc32(part) for part in group.all_gather(pattern(3 * MIB, group.rank()))]

    wanted = [zlib.crc32(pattern(3 * MIB, rank)) for rank in range(3)]
    assert pool.run(3, check, transport="relay", each={1: {"max_message_size": "64KiB"}}) == [wanted] * 3


EACH = 96 * MIB
# What to do, and how many times one rank's value the result takes.
CALLS = {
    "any function": (lambda a: meshkit.mesh_reduce("", a, len), 3),
    "bytes": (lambda a: meshkit.mesh_reduce("", a.base, len), 2),
    "CONCAT": (lambda a: meshkit.mesh_reduce("", {"a": a}, meshkit.CONCAT), 3),
    "np.concatenate": (lambda a: meshkit.mesh_reduce("", a, np.concatenate), 3),
    "SUM": (lambda a: meshkit.mesh_reduce("", a.reshape(1024, -1).T, meshkit.SUM), 1),
    "all_reduce_": (lambda a: meshkit.all_reduce_(a), 0),
    "all_reduce_, strided": (lambda a: meshkit.all_reduce_(a[::2]), 0),
    "all_reduce_, many": (lambda a: meshkit.all_reduce_(np.split(a, 4096)), 0),
    "reduce_scatter": (lambda a: meshkit.reduce_scatter(a), 1 / 3),
}
QUICK = ["SUM", "all_reduce_"]


@pytest.mark.parametrize("name", [*QUICK, *heavy(*(name for name in CALLS if name not in QUICK))])
def test_a_rank_holds_no_copy_beyond_its_result(lab, name):
    call, factor = CALLS[name]

    def work(rank):
        array = np.frombuffer(b"\1" * EACH, "i4") if name == "bytes" else np.ones(EACH // 4, "i4")
        meshkit.barrier()
        before = peak_memory()
        call(array)
        return peak_memory() - before

    assert all(-MIB < grown - factor * EACH < 64 * MIB for grown in lab.values(work, 3))

"""The verbs against bytes that no peer would send."""

import contextlib
import dataclasses
import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshkit
from meshkit.collectives import allgather, inplace, reducing, rooted
from meshkit.collectives.plans import NOTHING, Plan
from meshkit.core.view import View
from meshkit.runtime.communicator import Communicator
from meshkit.settings import Settings
from meshkit.transport.link import LinkClosedError, LinkPath, ReceiveLink, SendLink
from meshkit.values.blocks import ARRAY, Spec

from samples import frame, opening_frame


class Tape(ReceiveLink, SendLink):
    """Stands for a channel to one peer: plays some bytes, a few at a time, and swallows what it is sent."""

    members = range(2)

    def __init__(self, data, step):
        super().__init__(1)
        self._data, self._step = memoryview(data), step
        self.senders = self.receivers = {1: self}

    def read_into(self, piece):
        count = min(len(piece), len(self._data), self._step)
        if not count:
            raise LinkClosedError
        piece[:count], self._data = self._data[:count], self._data[count:]
        return count

    def write(self, piece):
        return len(piece)

    def ready(self):
        return True

    close = ready


VERBS = {
    "all_gather": ("", lambda call: allgather.all_gather(call, np.ones(3))),
    "barrier": ("", allgather.barrier),
    "all_reduce": ("op=sum", lambda call: reducing.all_reduce(call, np.ones(3), "sum")),
    "all_reduce_": ("op=sum", lambda call: inplace.all_reduce_(call, np.ones(3), "sum")),
    "broadcast": ("root=1", lambda call: rooted.broadcast(call, None, 1)),
    "all_to_all": ("", lambda call: rooted.all_to_all(call, [0, 1])),
}
ONE_BLOCK = msgpack.packb(msgpack.ExtType(0, bytes(4)))
LAYOUT = inplace._layout_digest("op=sum", (("", Spec(ARRAY, "<f8", 8, (3,))),), ())
KEY = (Plan("all_reduce_", ("agree", "all_reduce_", LAYOUT), NOTHING).key ^ 1).to_bytes(8, "little")
briefs = st.just(b"") | st.binary(max_size=8).map(
    lambda data: (struct.pack("<Q", 9 + len(data)) + b"\xc1" + KEY + data).ljust(64, b"\0")
)
atoms = st.sampled_from(
    [None, True, 0, 1, 3, 8, 24, -1, 2**40, 1.5, "", "<f8", "|O", b"", bytes(24), ONE_BLOCK, LAYOUT]
)
junk = st.recursive(atoms, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
specs = st.tuples(st.integers(0, 5) | junk, st.just("<f8") | junk, st.just(8) | junk, st.just([3]) | junk)
envelopes = junk | st.tuples(st.just(ONE_BLOCK) | junk, st.lists(specs, max_size=2), st.just([bytes(24)]) | junk)
envelopes |= st.tuples(st.just(LAYOUT), junk)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(list(VERBS)),
    envelopes,
    st.none() | st.tuples(junk, junk, junk, junk),
    st.binary(max_size=200),
    st.data(),
)
@settings(max_examples=400)
def test_the_frame_parser_raises_only_meshkits_errors(verb, envelope, odd_signature, rest, data):
    terms, steps_of = VERBS[verb]
    played = bytearray(data.draw(briefs) + opening_frame(odd_signature or (1, verb, "", terms), envelope))
    seconds = [b"", frame(1, None, envelope), opening_frame((1, verb, None, None), envelope)]
    played += data.draw(st.sampled_from(seconds)) + rest
    for position in data.draw(st.lists(st.integers(0, len(played) - 1), max_size=2)):
        played[position] = data.draw(st.integers(0, 255))
    communicator = Communicator(Settings(max_payload_size=1 << 20), None, View.first(2))
    call = communicator.collective(verb, "", None)
    call.scope = dataclasses.replace(call.scope, channel=Tape(played, data.draw(st.sampled_from([1, 7, 1000]))))
    tracemalloc.start()
    try:
        with contextlib.suppress(meshkit.MeshError):
            for awaited in steps_of(call):
                if any(waitable.path is LinkPath.CLOSED for waitable in awaited):
                    break
        assert tracemalloc.get_traced_memory()[1] < 80 << 20
    finally:
        tracemalloc.stop()
        communicator.close()

"""A rank's part in a trace, without a master."""

import sys

import pytest

from meshkit.process.gil import short_switch_interval
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.chrome_trace import Trace
from meshkit.watching.sampling.tracer import Tracer

START = pb.TraceOrder(kind=pb.TraceOrder.START, seconds=100, most_calls=3)
STOP = pb.TraceOrder(kind=pb.TraceOrder.STOP)


class Log:
    interval, note = 0.0, ""

    def __init__(self, *names):
        self.names, self.is_closed = names, False

    def take(self):
        return []

    def close(self):
        self.is_closed = True
        return [pb.TracePart.Call(name=name) for name in self.names]


def tracer_of(*logs):
    parts = []
    return Tracer(iter(logs).__next__, lambda message: parts.append(message.trace_part)), parts


def test_a_trace_whose_stream_broke_does_not_end_the_next_one():
    abandoned = Log("old")
    tracer, parts = tracer_of(abandoned, Log("new"))
    tracer.on_order(START)
    tracer.on_order(START)
    assert (parts, abandoned.is_closed) == ([], True)
    tracer.on_order(STOP)
    assert [([call.name for call in part.calls], part.is_last) for part in parts] == [(["new"], False), ([], True)]


def test_the_scripts_switch_interval_is_back_after_a_trace_that_ends_during_a_transfer():
    tracer, _ = tracer_of(Log())
    before = sys.getswitchinterval()
    tracer.on_order(START)
    assert sys.getswitchinterval() < before / 10
    with short_switch_interval():
        tracer.on_order(STOP)
    assert sys.getswitchinterval() == pytest.approx(before, rel=0.01)


def test_a_trace_says_that_it_is_cut_short():
    tracer, parts = tracer_of(Log(*"abcde"))
    tracer.on_order(START)
    tracer.on_order(STOP)
    assert (len(parts[0].calls), parts[1].note) == (3, "only its first 3 calls are in the trace")


def test_a_trace_without_calls_says_why():
    trace = Trace()
    trace.add("job", [pb.TracePart(rank=0, is_last=True)])
    assert trace.notes == ["no rank was seen in a call in that time. `meshkit status` says where they are"]

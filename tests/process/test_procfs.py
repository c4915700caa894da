"""What /proc says about this process."""

import os
import resource
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from meshkit.client.hello import process_age
from meshkit.process import procfs
from meshkit.watching.sampling.script_thread import ScriptThread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")


def test_the_fields_are_found_behind_an_odd_name():
    name = Path("/proc/self/comm")
    before = name.read_text().strip()
    name.write_text("a) T (b")
    try:
        status = procfs.stat(os.getpid(), threading.get_native_id())
    finally:
        name.write_text(before)
    assert (status.state, status.parent, status.is_forked) == ("R", os.getppid(), False)
    assert status.started == pytest.approx(psutil.Process().create_time() - psutil.boot_time(), abs=2)
    assert status.started < time.clock_gettime(time.CLOCK_BOOTTIME)


def test_nothing_is_known_of_a_process_that_does_not_exist():
    assert (procfs.stat(2**30), procfs.ancestry(2**30)) == (None, {})


def test_the_sampler_and_the_hello_do_without_it_while_descriptors_are_short():
    script = ScriptThread()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        answers = script.is_blocked(), process_age()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert answers == (True, 0)
    assert process_age() > 0

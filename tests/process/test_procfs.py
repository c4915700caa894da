"""What /proc says about this process."""

import os
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from meshkit.process import procfs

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

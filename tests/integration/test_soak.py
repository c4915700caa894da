import sys

import pytest

from harness import HERE
from network import Network


def test_a_short_soak_of_elastic_steps(lab):
    if reason := Network.why_not():
        pytest.skip(reason)
    soak = lab.start([sys.executable, HERE / "soak.py", "--faults", 10])
    assert (soak.wait(110), soak.stdout.endswith("; 0 jobs failed\n")) == (0, True), soak.stdout + soak.stderr

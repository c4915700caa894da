import sys

import pytest

from harness import HERE
from network import Network


def test_a_short_soak(lab):
    if reason := Network.why_not():
        pytest.skip(reason)
    soak = lab.start([sys.executable, HERE / "chaos.py", "--rounds", 4, "--lanes", 2])
    assert (soak.wait(110), soak.stdout.splitlines()[-1]) == (0, "4 rounds went well, 0 did not"), soak.stdout

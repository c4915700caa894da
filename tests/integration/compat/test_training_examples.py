"""The example of elastic training, and its twin on torch's DDP."""

import re
import signal

import psutil
import pytest

from harness import BIN, ROOT, free_port, until

pytest.importorskip("torch")
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def reports(output):
    """Returns the steps that have been evaluated, and the last accuracy."""
    lines = re.findall(r"^step (\d+) of 252: accuracy ([\d.]+)$", output, re.MULTILINE)
    return [int(step) for step, _ in lines], float(lines[-1][1])


def test_the_example_goes_on_through_a_kill_and_stops_on_notice(lab):
    command = [BIN / "meshkit", "run", "-n", 2, "--respawn", 1, ROOT / "examples/elastic_training.py"]
    run = lab.start(command)
    until(lambda: "step 42 " in run.stdout or not run.running, "the first epoch", 300)
    victim, survivor = psutil.Process(run.pid).children()[:2]
    victim.kill()
    until(lambda: "step 84 " in run.stdout or not run.running, "the second epoch", 300)
    survivor.send_signal(signal.SIGUSR1)
    *_, stop = reports(run.succeed(300))[0]
    assert 84 < stop < 252 and run.stderr.count("and is replaced") == 1
    steps, accuracy = reports(lab.start(command).succeed(300))
    assert steps == [step for step in range(42, 253, 42) if step > stop] and accuracy > 0.9


def test_its_twin_learns_as_much(lab):
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run = lab.start([BIN / "torchrun", *flags, ROOT / "examples/plain_training.py"], GLOO_SOCKET_IFNAME="lo")
    steps, accuracy = reports(run.succeed(600))
    assert steps == list(range(42, 253, 42)) and accuracy > 0.9

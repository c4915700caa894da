import compileall
import contextlib
import gc
import importlib.util
import inspect
import os
import re
import signal
import sys

import pytest

from harness import HERE, QUICK_IMPORTS, ROOT, Lab, clean_environment
from network import Network
from pool import Pool

with contextlib.suppress(ImportError):  # the GPU tests do without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_configure(config):
    sys.dont_write_bytecode = False  # or every worker of every run would rewrite the tests' assertions anew
    if not hasattr(config, "workerinput"):
        # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(QUICK_IMPORTS)]))


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE each of thousands of processes would compile meshkit anew."""
    if not hasattr(session.config, "workerinput"):
        for folder in (ROOT / "src", HERE):
            compileall.compile_dir(folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays. Tests that make many objects would scan all of it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    """The environments with the oldest and the newest dependencies have no torch."""
    if not importlib.util.find_spec("torch") and re.search("(import|from) torch", inspect.getsource(item.function)):
        pytest.skip("torch is not installed")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))  # for failed jobs' reports
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path, quick=True) as lab:
        yield lab


@pytest.fixture
def flags(lab):
    return lab.flags


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pool")) as lab:
        yield Pool(lab)


@pytest.fixture
def network(lab):
    if reason := Network.why_not():
        pytest.skip(reason)
    with Network(lab.directory) as network, lab:
        yield network

"""Real processes for tests: ranks that run a function, masters, and a check that none is left."""

import contextlib
import ctypes
import json
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import cloudpickle
import psutil

import meshkit
from meshkit.launch.processes import choose_port
from meshkit.launch.spawning import pickle_task

from network import Prefix
from nursery import fork_command, fork_rank

HERE = Path(__file__).parent
ROOT = HERE.parent
QUICK_IMPORTS = HERE / "quick_imports"
BIN = Path(sys.executable).parent
DEADLINE = 60
_MARK = "TEST_PROCESS_MARK"
_LAUNCHERS = ("MESHKIT_", "_MESHKIT", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "PMI", "GRPC_")
_LAUNCHERS += ("PALS_", "FLUX_", "JSM_", "MV2_", "MVP_", "LWS_", "AWS_BATCH_", "JOB_COMPLETION_", "TF_CONFIG", "TPU_")


def clean_environment():
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS) and "proxy" not in k.lower()}
    own = [str(HERE), str(Path(meshkit.__file__).parents[1])]  # wherever this process found it: a wheel, or the tree
    callers = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = os.pathsep.join(dict.fromkeys(own + callers))
    return {**kept, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def until(condition, what="the condition", deadline=DEADLINE):
    give_up = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < give_up, f"waited {deadline} s for {what}"
        time.sleep(0.01)
    return value


def heavy(*cases):
    """Further cases of a test, which are left to the heavy target."""
    import pytest  # the benchmarks use this module without it

    return [pytest.param(*(case if type(case) is tuple else [case]), marks=pytest.mark.heavy) for case in cases]


def free_port():
    return choose_port()


class Process:
    def __init__(self, command, environment, stem, prefix=(), is_forked=False):
        """A forked process without a command is a rank."""
        command = list(map(str, command))
        self.stem = stem
        with open(f"{stem}.out", "w") as out, open(f"{stem}.err", "w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            if not is_forked:
                words = [*map(str, prefix), *command]
                self.popen = subprocess.Popen(words, env=environment, cwd=stem.parent, **streams)
            elif command:
                self.popen = fork_command(stem, environment, prefix and prefix.host, command)
            else:
                self.popen = fork_rank(stem, environment, prefix and prefix.host)
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return Path(f"{self.stem}.out").read_text()

    @property
    def stderr(self):
        return Path(f"{self.stem}.err").read_text()

    @property
    def running(self):
        return self.popen.poll() is None

    def signal(self, number):
        """Returns the time."""
        self.popen.send_signal(number)
        return time.monotonic()

    def kill(self):
        at = self.signal(signal.SIGKILL)
        self.popen.wait()
        return at

    def wait(self, deadline=DEADLINE):
        try:
            return self.popen.wait(deadline)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.stem.name} hangs. Its stderr:\n{self.stderr}") from None

    def succeed(self, deadline=DEADLINE):
        assert self.wait(deadline) == 0, self.stderr
        return self.stdout


class Rank(Process):
    """Its function's value or exception, and when that came, can be read once it has ended."""

    def _outcome(self, deadline=DEADLINE):
        self.wait(deadline)
        file = Path(f"{self.stem}.outcome")
        assert file.exists(), f"{self.stem.name} ended with {self.popen.returncode}:\n{self.stderr}"
        return pickle.loads(file.read_bytes())

    def value(self, deadline=DEADLINE):
        self.succeed(deadline)
        return self._outcome()[0]

    def error(self, kind, deadline=DEADLINE):
        value, error, _ = self._outcome(deadline)
        assert isinstance(error, kind), f"expected {kind.__name__}, got {error or value!r}:\n{self.stderr}"
        return error

    @property
    def ended_at(self):
        return self._outcome()[2]


def run_rank(stem):
    function, arguments = pickle.loads(Path(f"{stem}.task").read_bytes())
    sys.argv = ["rank"]  # a master compares the commands of newcomers
    value = error = None
    try:
        value = function(*arguments)
    except BaseException as raised:
        error = raised
        raise
    finally:
        Path(f"{stem}.outcome").write_bytes(cloudpickle.dumps((value, error, time.monotonic())))


class Flags:
    """Lets ranks and the test wait for each other."""

    def __init__(self, directory):
        self._directory = directory

    def set(self, name):
        draft = self._directory / f"draft-{uuid.uuid4().hex}"  # several ranks may set one flag at once
        draft.write_text(repr(time.monotonic()))
        draft.rename(self._directory / f"flag-{name}")

    def is_set(self, name):
        flag = self._directory / f"flag-{name}"
        return flag.exists() and flag.stat().st_size > 0  # a script that writes its own flag creates it first

    def wait(self, *names):
        """Returns the time at which the last was set."""
        until(lambda: all(map(self.is_set, names)), f"the flags {names}")
        return max(float((self._directory / f"flag-{name}").read_text()) for name in names)


class Lab:
    """Starts processes, and afterwards ends them and whatever they started.

    Ranks on this host are forked, unless a variable must be there from the start. A `quick` lab also forks the ranks on
    other hosts, `master()` and `meshkit status`. The memory and the start of a forked process are not worth measuring.
    """

    def __init__(self, directory, quick=False):
        self.directory, self.quick = directory, quick
        self.flags = Flags(directory)
        self.environment = {**clean_environment(), _MARK: uuid.uuid4().hex, "XDG_STATE_HOME": str(directory / "state")}
        self._started = []

    def _can_fork(self, prefix, variables):
        if prefix and not (self.quick and isinstance(prefix, Prefix)):
            return False
        return not any(name.startswith(("PYTHON", "LD_", "GRPC")) for name in variables)

    def start(self, command, prefix=(), **variables):
        is_status = list(command[:2]) == [BIN / "meshkit", "status"]
        return self._start(Process, command, prefix, variables, is_status and self.quick)

    def _start(self, kind, command, prefix, variables, may_fork):
        stem = self.directory / f"{kind.__name__.lower()}-{len(self._started)}"
        environment = {**self.environment, **{k: str(v) for k, v in variables.items() if v is not None}}
        self._started.append(kind(command, environment, stem, prefix, may_fork and self._can_fork(prefix, variables)))
        return self._started[-1]

    def call(self, function, *arguments, prefix=(), **variables):
        stem = self.directory / f"rank-{len(self._started)}"
        Path(f"{stem}.task").write_bytes(pickle_task((function, arguments)))
        command = [sys.executable, "-c", "import harness, sys; harness.run_rank(sys.argv[1])", stem]
        return self._start(Rank, [] if self._can_fork(prefix, variables) else command, prefix, variables, True)

    def ranks(self, function, size, master=None, only=None, prefixes=None, **variables):
        """Runs `function(rank)` with hand-set variables, and so with an embedded master unless one is given."""
        if master:
            variables = {"MESHKIT_MASTER": master.address, "MESHKIT_JOB": "job", **variables}
        else:
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **variables}
        return [
            self.call(
                function, rank, prefix=prefixes[rank] if prefixes else (), RANK=rank, WORLD_SIZE=size, **variables
            )
            for rank in (range(size) if only is None else only)
        ]

    def values(self, function, size, deadline=DEADLINE, **options):
        return [rank.value(deadline) for rank in self.ranks(function, size, **options)]

    def master(self, *flags, port=0, prefix=(), **variables):
        master = self._start(Process, [BIN / "meshkit-master", "--port", port, *flags], prefix, variables, self.quick)
        try:
            until(lambda: master.stdout.endswith("\n") or not master.running, "the master to listen")
        except AssertionError:
            master.kill()  # or it would take the port of the next
            raise
        assert master.stdout.startswith("listening on "), master.stderr
        master.address, master.page = master.stdout.split()[2], master.stdout.split()[-1]
        master.port = int(master.address.rpartition(":")[2])
        return master

    def script(self, text, name="script.py"):
        (self.directory / name).write_text(textwrap.dedent(text))
        return self.directory / name

    def reports(self):
        """Those that failed jobs have left, the oldest first."""
        return [json.loads(file.read_text()) for file in sorted(self.directory.glob("state/meshkit/report-*.json"))]

    def living(self):
        """Every process that came from this lab, however it has detached itself."""
        found, mark = [], f"{_MARK}={self.environment[_MARK]}".encode()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{pid}/cwd") == str(self.directory)
                # A forked process shows the environment that its ancestor was started with.
                if is_here or mark in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(psutil.Process(pid))
        return [process for process in found if process.pid != os.getpid()]

    def embedded_masters(self):
        found = []
        for process in self.living():
            with contextlib.suppress(psutil.Error):
                if "meshkit-embedded-master" in process.cmdline():
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
        while strays := self.living():
            for process in strays:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def peak_memory(pid="self"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def transports(group):
    return {link.transport for channel in group._communicator._channels for link in channel.senders.values()}

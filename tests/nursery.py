"""Forks ranks and commands from a process that has already done their imports, which are most of what they cost.

Each is an ordinary child of the test's process, and exits as a script does. It has used no gRPC before.
"""

import atexit
import builtins
import ctypes
import functools
import gc
import importlib.util
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

from network import move_to_host

_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """As much of Popen as the harness uses."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=60):
        started = time.monotonic()
        while self.poll() is None:
            waited = time.monotonic() - started
            if waited > timeout:
                raise subprocess.TimeoutExpired("a forked process", timeout)
            time.sleep(min(0.003 + waited / 50, 0.03))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


_FOR_RANKS = ("pytest", "harness", "meshkit.world", "meshkit.client.client")
_FOR_COMMANDS = ("meshkit.cli.master", "meshkit.master.server", "meshkit.cli.main", "meshkit.client.queries")


@functools.cache
def _nursery(*modules):
    from harness import clean_environment

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    nursery = subprocess.Popen([sys.executable, __file__, *modules], env=clean_environment(), **pipes)
    atexit.register(nursery.communicate)
    return nursery


def _fork(nursery, stem, environment, host, command):
    print(json.dumps([str(stem), environment, host, command]), file=nursery.stdin, flush=True)
    return Child(int(nursery.stdout.readline()))


def fork_rank(stem, environment, host):
    """Runs the pickled function in `stem`.task, whose text hints at the imports that it needs."""
    task = Path(f"{stem}.task").read_bytes()
    with_torch = re.search(b"torch|gpus|horovod|pool", task) and importlib.util.find_spec("torch")
    with_optimizers = with_torch and re.search(b"optim|compile|horovod|pool", task)  # they import torch's compiler
    nursery = _nursery(*["torch"] * bool(with_torch), *["torch._dynamo"] * bool(with_optimizers), *_FOR_RANKS)
    return _fork(nursery, stem, environment, host, None)


def fork_command(stem, environment, host, command):
    """Runs one of meshkit's installed commands."""
    return _fork(_nursery(*_FOR_COMMANDS), stem, environment, host, command)


def _serve():
    """Returns only in a child."""
    for line in sys.stdin:
        reader, writer = os.pipe()
        if middle := os.fork():
            os.waitpid(middle, 0)  # now the rank is the test's child
            print(int(os.read(reader, 20)), flush=True)
            os.close(reader), os.close(writer)
        elif rank := os.fork():
            os.write(writer, b"%d" % rank)
            os._exit(0)
        else:
            os.close(reader), os.close(writer)
            return json.loads(line)
    os._exit(0)


def _skip_destructors():
    """Ends the exit before the C++ destructors of what is loaded by now. Those of later libraries still run."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # it is called with the status


def _import(modules):
    from meshkit.process.grpc_setup import quiet_grpc

    gc.disable()
    with quiet_grpc():
        for module in modules:
            importlib.import_module(module)
            if module == "torch":
                _skip_destructors()
    gc.freeze()  # or each child would scan, and so copy, all that is imported
    gc.enable()


class _Libraries:
    """Spares the large libraries when Python takes its modules apart, which would copy every page of theirs.

    Python begins that by clearing `builtins._`, after all exit handlers. meshkit, gRPC and the script end as usual.
    """

    def __init__(self):
        packages = ("torch", "torchgen", "sympy", "mpmath", "numpy", "pytest", "_pytest")
        self._modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in packages}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._modules))

    def __del__(self):
        for name in self._modules:
            sys.modules.pop(name, None)


if __name__ == "__main__":
    _import(sys.argv[1:])
    builtins._ = _Libraries()
    stem, environment, host, command = _serve()
    os.chdir(os.path.dirname(stem))
    for descriptor, path in enumerate([os.devnull, f"{stem}.out", f"{stem}.err"]):
        os.dup2(opened := os.open(path, os.O_RDWR), descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(environment)
    if host:
        move_to_host(*host)
    if command:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
    else:
        sys.modules["harness"].run_rank(stem)

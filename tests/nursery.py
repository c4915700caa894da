"""Forks rank processes from one that has already done their imports, which are most of what a rank costs.

A rank is an ordinary child of the test's process, and exits as a script does. It has used no gRPC before.
"""

import atexit
import ctypes
import functools
import gc
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time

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
        give_up = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(0.003)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _nursery(*more_modules):
    from harness import clean_environment

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    modules = ["pytest", "harness", "meshkit.world", "meshkit.client.client", *more_modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    nursery = subprocess.Popen([sys.executable, __file__, *modules], env=clean_environment(), **pipes)
    atexit.register(nursery.communicate)
    return nursery


def fork_rank(stem, environment, task):
    """`task` is the rank's pickled function, which hints at the imports that it needs."""
    with_torch = re.search(b"torch|gpus|horovod|pool", task) and importlib.util.find_spec("torch")
    with_optimizers = with_torch and re.search(b"optim|compile|horovod|pool", task)  # they import torch's compiler
    nursery = _nursery(*["torch"] * bool(with_torch), *["torch._dynamo"] * bool(with_optimizers))
    print(json.dumps([str(stem), environment]), file=nursery.stdin, flush=True)
    return Child(int(nursery.stdout.readline()))


def _serve():
    """Returns only in a rank."""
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


if __name__ == "__main__":
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()  # or each rank would scan, and so copy, all that is imported
    stem, environment = _serve()
    os.chdir(os.path.dirname(stem))
    for descriptor, path in enumerate([os.devnull, f"{stem}.out", f"{stem}.err"]):
        os.dup2(opened := os.open(path, os.O_RDWR), descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["harness"].run_rank(stem)

"""Runs the GPU tests, and then the benchmark beside torch's NCCL backend, on however many GPUs there are.

It needs no network and installs nothing: it uses this Python, the checkout's source, and the caller's PYTHONPATH.
It ends within 8 minutes. It exits with 1 if a test fails, and with 2 if only the benchmark fails or misses its target.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["integration/test_nccl.py", "integration/test_nccl_streams.py", "integration/test_nccl_faults.py"]
TESTS += ["integration/compat/test_horovod_cuda.py", "integration/test_watching.py"]
TESTS += ["integration/compat/test_data_parallel_steps.py", "integration/test_slow_jobs.py"]
# The modules, and the packages that have them.
NEEDED = {"grpc": "grpcio", "google.protobuf": "protobuf", "pytest_timeout": "pytest-timeout"}
NEEDED |= {name: name for name in ("cloudpickle", "ifaddr", "msgpack", "numpy", "psutil", "pytest", "torch")}
# When each part must have ended, in seconds from the start; and how long one gets to tidy up after that.
TESTS_END, BENCHMARK_END, GRACE = 320, 460, 8


def is_missing(module):
    with contextlib.suppress(ImportError):
        return importlib.util.find_spec(module) is None
    return True


def run(arguments, seconds, environment):
    """Returns whether it succeeded in time. Whatever it has started ends with it."""
    print(f"\n$ python {' '.join(arguments)}", flush=True)
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True)
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        print(f"\nIt has had its {seconds:.0f} s, and is stopped.", flush=True)
        return False
    finally:
        process.send_signal(signal.SIGINT)  # pytest then reports the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    started = time.monotonic()
    if missing := [package for module, package in NEEDED.items() if is_missing(module)]:
        return f"this Python lacks {', '.join(missing)}: install that, or add a folder that has it to PYTHONPATH"
    callers = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *callers]), "PYTHONUNBUFFERED": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's own plug-ins may be slow, or broken
    if not run(["-c", "import torch; print(torch.cuda.get_device_name(), torch.cuda.nccl.version())"], 60, environment):
        return "this needs a GPU and a CUDA build of torch"
    pytest = ["-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider", "-m", "gpu", "-v", "--tb=short"]
    passed = run([*pytest, *(f"tests/{name}" for name in TESTS)], started + TESTS_END - time.monotonic(), environment)
    left = started + BENCHMARK_END - time.monotonic()
    is_fast = run(["benchmarks/gpu.py", "--seconds", f"{min(0.6 * left, 120):.0f}"], left, environment)
    print(f"\nThe tests {'passed' if passed else 'FAILED'}. The benchmark {'met' if is_fast else 'MISSED'} its target.")
    return 1 if not passed else 0 if is_fast else 2


if __name__ == "__main__":
    sys.exit(main())

"""Runs the distributed tests in torch's wheel on Gloo and on meshkit, and writes one line of JSON for each.

    python torch_suite.py REPORT WORLD_SIZE [SHARE/SHARES [TEST ...]]

Every test gets fresh ranks, as in torch's own runs. They are forked from this process, which has done the imports.
"""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import unittest


class InPlaceOfGloo(str):
    """A backend's name. Some tests build their model only `if BACKEND == "gloo"`."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load_suite(world_size):
    # The suite decides at import what to skip, by the backend's name. So meshkit gets exactly the tests that Gloo gets.
    os.environ.update(BACKEND="gloo", WORLD_SIZE=world_size, INIT_METHOD="file://", GLOO_SOCKET_IFNAME="lo")
    for module in ("meshkit.compat.torch", "meshkit.client.client", "meshkit.client.watchdog", "torch._dynamo"):
        importlib.import_module(module)
    from torch.testing._internal.distributed import distributed_test as suite

    class Forked(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    Forked.setUpClass()
    return suite, Forked


def run_one(suite, case, name, backend):
    """Returns the outcome, and the reason for any but a pass."""
    suite.BACKEND, os.environ["BACKEND"] = InPlaceOfGloo(backend), backend
    result = unittest.TestResult()
    with tempfile.TemporaryDirectory() as directory:
        suite.INIT_METHOD = f"file://{directory}/store"
        case(name).run(result)
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main(report, world_size, share="0/1", *chosen):
    suite, case = load_suite(world_size)
    first, step = map(int, share.split("/"))
    with open(report, "w") as lines:
        for name in (chosen or unittest.TestLoader().getTestCaseNames(case))[first::step]:
            gloo = run_one(suite, case, name, "gloo")
            outcomes = {
                "gloo": gloo,
                "meshkit": gloo if gloo[0] == "skipped" else run_one(suite, case, name, "meshkit"),
            }
            print(json.dumps({"test": name, **outcomes}), file=lines, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

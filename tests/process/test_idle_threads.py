"""Which threads count as blocked outside meshkit.

These tests fail if a release of Python or torch moves the functions.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshkit.process import idle_threads

from harness import until


def frame_of(thread):
    return sys._current_frames()[thread.ident]


def test_a_pools_worker_is_idle_only_without_work():
    has_begun, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        until(lambda: idle_threads.waits_for_another_thread(frame_of(worker)))
        pool.submit(lambda: has_begun.set() or may_end.wait())
        has_begun.wait()
        is_idle = idle_threads.waits_for_another_thread(frame_of(worker))
        may_end.set()
    assert not is_idle


@pytest.mark.parametrize(
    ("daemon", "timeout", "is_idle"), [(False, None, True), (False, 99, False), (True, None, False)]
)
def test_a_join_counts_if_only_a_thread_that_is_judged_itself_can_end_it(daemon, timeout, is_idle):
    may_end = threading.Event()
    joined = threading.Thread(target=may_end.wait, daemon=daemon)
    joiner = threading.Thread(target=joined.join, args=(timeout,))
    joined.start(), joiner.start()
    try:
        until(lambda: frame_of(joiner).f_code.co_name in ("join", "_wait_for_tstate_lock"))
        assert idle_threads.waits_for_another_thread(frame_of(joiner)) is is_idle
    finally:
        may_end.set()
        joiner.join()


def test_the_scripts_own_function_of_the_same_name_is_busy():
    def _worker():
        return idle_threads.waits_for_another_thread(sys._getframe())

    assert not _worker()


def test_a_wait_for_one_of_torchs_futures_is_known():
    import torch

    future = torch.futures.Future()
    waiter = threading.Thread(target=future.wait)
    waiter.start()
    try:
        until(lambda: idle_threads.may_wait_in_torch(frame_of(waiter)))
        assert not idle_threads.may_wait_in_torch(sys._getframe())
    finally:
        future.set_result(None)
        waiter.join()


def test_a_function_that_a_release_has_dropped_draws_one_warning_and_its_threads_are_busy(monkeypatch, caplog):
    monkeypatch.setattr(idle_threads, "_POOL_WORKER", [("concurrent.futures.thread", "_dropped")])
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        until(lambda: frame_of(worker).f_code.co_name == "_worker")
        assert not any(idle_threads.waits_for_another_thread(frame_of(worker)) for _ in range(2))
    (warning,) = caplog.messages
    assert "this release of concurrent.futures.thread has no _dropped" in warning

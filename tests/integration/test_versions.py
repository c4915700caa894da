"""This release beside 0.1.0, whose source comes from the repository's history."""

import pickle
import subprocess
import sys

import pytest

import meshkit

from harness import ROOT, until

FIRST_RELEASE = "144d092"

JOB = """
    import os, pathlib, time
    import numpy as np, meshkit

    def after(flag):
        while not pathlib.Path(f"flag-{flag}").exists():
            time.sleep(0.01)

    rank = meshkit.init(stall_warning=1).rank()
    assert meshkit.all_reduce(np.ones(100_000))[0] == 3
    if rank == 2:
        after("warned")
    meshkit.barrier("slow")
    print("joined", flush=True)
    after("restarted")
    if rank == 2:
        raise ValueError("a bad batch")
    try:
        meshkit.barrier()
    except meshkit.PeerLostError as error:
        print(error.ranks, "a bad batch" in str(error), meshkit.shrink().all_gather(rank))
    try:
        meshkit.recv(1 - rank)
    except meshkit.MismatchError:
        print("cycle", meshkit.__version__)
"""


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The variables under which Python imports 0.1.0."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": folder / "src"}


def start_ranks(lab, master, text, releases, **variables):
    script, size = lab.script(text), len(releases)
    variables = {"MESHKIT_MASTER": master.address, "MESHKIT_JOB": "job", "WORLD_SIZE": size, **variables}
    return [lab.start([sys.executable, script], RANK=n, **variables, **each) for n, each in enumerate(releases)]


@pytest.mark.parametrize("is_old", ["the ranks", "the master"])
def test_ranks_and_a_master_of_two_releases_warn_blame_shrink_and_find_cycles(lab, flags, old, is_old):
    of_ranks, of_master = (old, {}) if is_old == "the ranks" else ({}, old)
    master = lab.master(**of_master)
    ranks = start_ranks(lab, master, JOB, [of_ranks] * 3, MESHKIT_LIVENESS_TIMEOUT=8)
    until(lambda: any("in barrier('slow') at script.py" in rank.stderr for rank in ranks))
    flags.set("warned")
    until(lambda: all(rank.stdout for rank in ranks))
    master.kill()
    master = lab.master(port=master.port, **of_master)
    until(lambda: "registering again" in master.stderr)
    flags.set("restarted")
    version = "0.1.0" if of_ranks else meshkit.__version__
    assert [rank.succeed() for rank in ranks[:2]] == [f"joined\n[2] True [0, 1]\ncycle {version}\n"] * 2


@pytest.mark.parametrize("master_is_old", [False, True])
def test_ranks_that_cannot_talk_are_told_so_by_name(lab, old, master_is_old):
    master = lab.master(**(old if master_is_old else {}))
    for rank in start_ranks(lab, master, "import meshkit; meshkit.barrier()", [old, {}]):
        assert rank.wait(20) == 1
        last_line = rank.stderr.splitlines()[-1]
        assert all(words in last_line for words in ("0.1.0", meshkit.__version__, "cannot talk to each other"))


@pytest.mark.parametrize("first_call", ["", "meshkit.barrier()"])
def test_steps_ask_for_a_newer_master(lab, old, first_call):
    text = f"import meshkit\n{first_call}\nnext(meshkit.steps({{}}))"
    for rank in start_ranks(lab, lab.master(**old), text, [{}] * 2):
        assert (rank.wait(20), "steps() needs a newer master" in rank.stderr.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize("ranks_are_old", [False, True])
def test_a_master_that_refuses_a_formed_jobs_return_does_not_end_it(lab, flags, old, ranks_are_old):
    text = """
        import pathlib, time, meshkit
        print(meshkit.all_reduce(1), flush=True)
        while not pathlib.Path("flag-refused").exists():
            time.sleep(0.01)
        time.sleep(meshkit.rank())
        print(meshkit.new_group([0, 1]).all_reduce(1))
        meshkit.barrier()
    """
    master = lab.master()
    ranks = start_ranks(lab, master, text, [old if ranks_are_old else {}] * 2)
    until(lambda: all(rank.stdout for rank in ranks))
    master.kill()
    newer = lab.script(
        """
        from meshkit import protocol
        from meshkit.cli.master import main

        def common_version(*_):
            print("refused", flush=True)

        protocol.common_version = common_version
        main()
        """,
        "newer_master.py",
    )
    master = lab.start([sys.executable, newer, "--port", master.port])
    until(lambda: master.stdout.count("refused") >= 4)
    flags.set("refused")
    assert [(rank.succeed(), rank.stderr) for rank in ranks] == [("2\n2\n", "")] * 2


def test_what_the_first_release_stored_opens(lab, old):
    client = """
        import pickle, sys, meshkit
        from meshkit.addresses import served_at
        from meshkit.settings import Settings
        from meshkit.v1.master_pb2 import StoreRequest

        if meshkit.__version__ == "0.1.0":
            from meshkit.session.store import StoreClient
        else:
            from meshkit.client.store import StoreClient
        settings = Settings.load({"master": sys.argv[1]})
        store = StoreClient(settings, served_at(settings.master, None, False), "run")
        if meshkit.__version__ == "0.1.0":
            ops = pickle.dumps([meshkit.MEAN, meshkit.CONCAT])
            store.call(StoreRequest(verb=StoreRequest.SET, keys=["ops"], values=[ops]), 9)
        print(store.call(StoreRequest(verb=StoreRequest.ADD, keys=["count"], amount=5), 9).values[0].decode())
        print(store.call(StoreRequest(verb=StoreRequest.GET, keys=["ops"]), 9).values[0].hex())
    """
    script, outputs = lab.script(client), []
    for release in (old, {}):
        master = lab.master("--state-dir", lab.directory / "state", **release)
        outputs.append(lab.start([sys.executable, script, master.address], **release).succeed().split())
        master.kill()
    assert [count for count, _ in outputs] == ["5", "10"]
    assert pickle.loads(bytes.fromhex(outputs[1][1])) == [meshkit.MEAN, meshkit.CONCAT]

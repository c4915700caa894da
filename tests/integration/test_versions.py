"""This release beside the earlier ones, whose source comes from the repository's history."""

import subprocess
import sys

import pytest

import meshkit

from harness import BIN, ROOT, until

RELEASES = {"0.1.0": "144d092", "0.2.0": "145922d"}


@pytest.fixture
def release(lab):
    """Gives the variables under which Python imports an earlier release."""

    def unpack(version):
        command = ["git", "archive", RELEASES[version], "src"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
        if archive.returncode:
            pytest.skip("this checkout lacks the history")
        subprocess.run(["tar", "x", "-C", lab.directory], input=archive.stdout, check=True)
        return {"PYTHONPATH": lab.directory / "src"}

    return unpack


@pytest.mark.parametrize("is_old", ["the rank", "the master"])
def test_a_refusal_names_both_releases(lab, release, is_old):
    old = release("0.2.0")
    of_rank, of_master = (old, {}) if is_old == "the rank" else ({}, old)
    master = lab.master(**of_master)
    command = [sys.executable, "-c", "import meshkit; meshkit.barrier()"]
    rank = lab.start(command, MESHKIT_MASTER=master.address, RANK=0, WORLD_SIZE=2, **of_rank)
    assert rank.wait(20) == 1
    assert all(version in rank.stderr.splitlines()[-1] for version in ("0.2.0", meshkit.__version__))


@pytest.mark.heavy
@pytest.mark.parametrize("version", RELEASES)
def test_the_stores_of_an_earlier_release_open(lab, release, version):
    text = """
        import sys
        from meshkit.compat.torch import Store

        store = Store(sys.argv[1], "run")
        print(store.add("count", 5), store.compare_set("text", "", sys.argv[2]).decode())
    """
    script, outputs = lab.script(text), []
    for word, variables in [("first", release(version)), ("second", {})]:
        master = lab.master("--state-dir", lab.directory / "state", **variables)
        outputs.append(lab.start([sys.executable, script, master.address, word], **variables).succeed())
        master.kill()
    assert outputs == ["5 first\n", "10 first\n"]


def test_the_report_of_an_earlier_release_opens(lab, release):
    script = lab.script("import meshkit; meshkit.barrier(); assert meshkit.rank() == 0, 'a bad batch'")
    assert lab.start([BIN / "meshkit", "run", "-n", 2, script], **release("0.2.0")).wait() == 1
    assert until(lab.reports)[0]["meshkit"].startswith("0.2.0")
    assert "raised AssertionError: a bad batch" in lab.start([BIN / "meshkit", "status", "--last"]).succeed()

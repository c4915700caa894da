"""The package as a user gets it: built, installed elsewhere, without torch, and beside old dependencies."""

import re
import shutil
import subprocess
import sys

import pytest

from environments import environment
from harness import BIN, ROOT

DEMO = ROOT / "examples" / "passage_ranking.py"
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "trustme"]
MAIN_TESTS = ["codec", "containers", "verbs", "disagreement", "joining", "faults", "guest", "async", "exits"]
MAIN_TESTS += ["signals"]
OLDEST = [
    f"{name}=={version}.*"
    for name, version in re.findall(r'^    "(\w+)>=([\d.]+)",$', (ROOT / "pyproject.toml").read_text(), re.M)
]


def files_of(names):
    return [next((ROOT / "tests").rglob(f"test_{name}.py")) for name in names]


def assert_demo_runs(lab, python, *arguments):
    output = lab.start([python, DEMO, *arguments], PYTHONPATH="").succeed(100)
    assert re.search(r"MRR@10 = 0\.[1-9].*\none process alone gets exactly the same\n$", output)


def test_the_demo(lab):
    assert_demo_runs(lab, sys.executable, 2000)


@pytest.mark.heavy
def test_an_evaluation_survives_a_loss(lab):
    job = lab.start([BIN / "meshkit", "run", "-n", 4, "--keep-going", ROOT / "examples" / "survive_a_loss.py"])
    assert job.wait() == 137
    assert re.fullmatch(
        r".*rank 2 .* is gone.*\ngoing on with 3 ranks\naccuracy 0.7143 over all 10,000 examples\n", job.stdout
    )
    assert "Traceback" not in job.stderr


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_beside_the_oldest_dependencies(lab):
    if sys.version_info >= (3, 12):
        pytest.skip("the oldest NumPy has no wheel for this Python")
    assert len(OLDEST) == 6
    assert_demo_runs(lab, environment("oldest", *OLDEST) / "python", 2000)


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_into_a_clean_environment_it_runs_the_demo(lab, source):
    subprocess.run([sys.executable, "-m", "venv", lab.directory / "venv"], check=True)
    python, package = lab.directory / "venv/bin/python", f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", lab.directory, ROOT], check=True)
        (package,) = lab.directory.glob("meshkit-*-py3-none-any.whl")
    subprocess.run([python, "-m", "pip", "install", "--quiet", package], check=True)
    assert lab.start([python, "-c", "import torch"]).wait() == 1
    assert str(lab.directory) in lab.start([python, "-c", "import meshkit; print(meshkit)"], PYTHONPATH="").succeed()
    assert_demo_runs(lab, python)


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not on the PATH")
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_the_demo_on_conda_forges_python(lab, version):
    prefix = lab.directory / "conda"
    create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}", "pip"]
    subprocess.run(create, check=True)
    subprocess.run([prefix / "bin/pip", "install", "--quiet", ROOT], check=True)
    assert_demo_runs(lab, prefix / "bin/python")
    assert "rank 0 -> 1: shm" in lab.start([prefix / "bin/meshkit", "doctor"], PYTHONPATH="").succeed()


@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("version", "pins"), [("3.10", OLDEST), ("3.13", [])])
def test_the_main_tests_with_the_oldest_and_the_newest(version, pins):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], capture_output=True, check=False).returncode:
        pytest.skip(f"python{version} is not on the PATH")
    tools = environment(version, *pins, *TEST_TOOLS, python=python)
    files = files_of(MAIN_TESTS)
    subprocess.run([tools / "pip", "install", "--quiet", "--force-reinstall", "--no-deps", ROOT], check=True)
    subprocess.run(
        [tools / "pytest", "-q", "--tb=short", "-n", "3", "-o", "pythonpath=tests", *files], cwd=ROOT, check=True
    )


@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("pins", "names"),
    [
        (["torch==2.1.2", "numpy<2"], "codec containers launching horovod xla xla_alone"),
        (["torch==2.9.0"], "torch_backend torchrun"),
        (["torch==2.14.1"], "codec launching torch_backend torch_backend_jobs store torchrun horovod_optimizer"),
    ],
    ids=["the oldest", "the oldest for torch.distributed's adapters", "the newest"],
)
def test_other_releases_of_torch(pins, names):
    tools = environment(pins[0].replace("==", "-"), *pins, *TEST_TOOLS)
    files = files_of(names.split())
    subprocess.run([tools / "pytest", "-q", "--tb=short", "-n", "2", *files], cwd=ROOT, check=True)

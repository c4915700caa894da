"""Other Python environments, for tests that need what cannot live beside the development packages."""

import fcntl
import subprocess
import sys

from harness import ROOT


def environment(name, *requirements, python=sys.executable):
    """The `bin` folder of `.venv-NAME`, with this checkout and the requirements in it. It is made once, and kept."""
    return _made(name, lambda folder: [python, "-m", "venv", folder], requirements)


def with_torch(release):
    """The same with conda-forge's CPU build of a release of torch. PyPI's would bring gigabytes of CUDA."""
    packages = ["python=3.11", "pip", f"pytorch={release}.*=cpu_generic*"]
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", *packages, "--prefix"]
    return _made(f"torch-{release}", lambda folder: [*create, folder], ())


def _made(name, creation, requirements):
    folder = ROOT / f".venv-{name}"
    project = (ROOT / "pyproject.toml").read_text().partition("[tool.")[0]  # the tools' settings install nothing
    stamp, wanted = folder / ".requirements", "\n".join([*requirements, project])
    with open(ROOT / f".venv-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            subprocess.run(creation(folder), check=True)
            install = [folder / "bin/pip", "install", "--quiet", "--editable", ROOT, "psutil", *requirements]
            subprocess.run(install, check=True)
            stamp.write_text(wanted)
    return folder / "bin"

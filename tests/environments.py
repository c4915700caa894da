"""Other Python environments, for tests that need what cannot live beside the development packages."""

import fcntl
import subprocess
import sys

from harness import ROOT


def environment(name, *requirements, python=sys.executable):
    """The `bin` folder of `.venv-NAME`, with this checkout and the requirements in it. It is made once, and kept."""
    folder = ROOT / f".venv-{name}"
    folder.mkdir(exist_ok=True)
    stamp, wanted = folder / ".requirements", "\n".join([*requirements, (ROOT / "pyproject.toml").read_text()])
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            subprocess.run([python, "-m", "venv", folder], check=True)
            install = [folder / "bin/pip", "install", "--quiet", "--editable", ROOT, "psutil", *requirements]
            subprocess.run(install, check=True)
            stamp.write_text(wanted)
    return folder / "bin"

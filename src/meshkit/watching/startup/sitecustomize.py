"""Has a watched script's descendants watched too, from when they import torch.

`watch()` puts this folder on PYTHONPATH, so every Python that the script starts runs this file first. That may be any
Python, with or without meshkit. It must look no different for it.
"""

import os
import sys


class _TorchImport:
    """A finder that finds nothing, and only learns what is imported."""

    is_seen = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and not self.is_seen:
            self.is_seen = True
            try:
                from meshkit import watch
            except ImportError:
                return
            watch()


sys.meta_path.insert(0, _TorchImport())
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
# The file of this name that would have run. If there is none, Python expects the ImportError.
del sys.modules[__name__]
__import__(__name__)

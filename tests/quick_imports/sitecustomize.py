"""Keeps the garbage collector off the large libraries, in every process that a test starts.

To scan their objects during the import, and again at the exit, takes a third of a short script's time.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_LARGE = {"torch", "torch._dynamo", "numpy", "jax", "pandas", "datasets"}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _LARGE:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        load = spec.loader.exec_module

        def exec_module(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                load(module)
            finally:
                gc.freeze()
                if was_enabled:
                    gc.enable()

        spec.loader.exec_module = exec_module
        return spec


# Right before the usual finder, so that the watcher's and any other still come first.
sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())

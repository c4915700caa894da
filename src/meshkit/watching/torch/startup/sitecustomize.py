"""Has a watched script's descendants watched too, from when they import torch.

`watch()` puts this folder on PYTHONPATH, so every Python that the script starts runs this file first. That may be any
Python, with or without meshkit. It must look no different for it.
"""

import os
import sys

TYPE_CHECKING = False  # to import `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _TorchFinder:
    """Finds torch by way of the other finders, and has the process watched once it is loaded.

    Finders run under a lock that holds up every thread's imports, so meshkit is not imported here.
    """

    is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "torch" or self.is_finding:
            return None
        import importlib.machinery
        import importlib.util

        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                load(module)
                _watch()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _watch() -> None:
    import importlib.util

    try:
        spec = importlib.util.find_spec("meshkit")
        if spec and spec.origin:  # a mere folder of that name has no origin
            from meshkit import watch

            watch()
    except Exception as error:
        print(f"meshkit: this process is not watched: {error!r}", file=sys.stderr)


sys.meta_path.insert(0, _TorchFinder())
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
# The file of this name that would have run. If there is none, Python expects the ImportError.
del sys.modules[__name__]
__import__(__name__)

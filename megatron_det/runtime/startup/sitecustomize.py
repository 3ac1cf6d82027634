"""Guards this process's files, directs its imports, and then runs the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 11) and importlib.util.find_spec("megatron_det"):
        from megatron_det.runtime import commit_imports, guard

        guard.install_if_requested()
        commit_imports.install_if_requested()

    _others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
    if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules[__name__])

"""Gives the counted clock to each process that a test starts, if and when it imports the latency table."""

import sys
from importlib.machinery import PathFinder


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name != "neuroevo.runtimes.latency":
            return None
        sys.meta_path.remove(self)
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            if "counted_clock" not in sys.modules:  # otherwise it is being imported, by conftest.py
                import counted_clock

                counted_clock.install()

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, AfterImport())

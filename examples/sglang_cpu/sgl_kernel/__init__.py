"""A stub of SGLang's kernel package, which is published only for GPUs. Any name can be imported, and none called."""

import sys
from importlib.machinery import ModuleSpec


class _Absent:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"sgl_kernel is a stub, and has no {self.__name__}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name)


class _Submodules:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())

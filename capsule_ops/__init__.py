from . import reference  # noqa: F401
from .functional import *  # noqa: F403


def __getattr__(name):
    import importlib

    if name == "accelerate":
        return importlib.import_module("capsule_ops.dropin").accelerate
    if name == "nn":
        return importlib.import_module("capsule_ops.nn")
    raise AttributeError(name)

"""What the two loaders share. They run under the engine's own Python, as `LOADER FOLDER...`."""

import importlib.abc
import importlib.machinery
import os
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 << 30)

# No telemetry and no look-ups. Without a host address, both engines find one by opening a socket.
os.environ |= dict.fromkeys(
    ["DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1"
)
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class _Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        stub = MagicMock(name=module.__name__)
        module.__getattr__ = lambda name: getattr(stub, name)


def stub(*packages):
    """Stands in for GPU kernels, and for packages that loading weights imports and does not call."""
    sys.meta_path.insert(0, _Stubs(packages))


def filled_with_nan(model):
    """So that a parameter that is never loaded shows."""
    for parameter in model.parameters():
        parameter.data.reshape(-1).view(torch.uint8).fill_(0xFF)
    return model


def load_each(load):
    """Leaves FOLDER.pt beside each folder: the model's parameters, or the error that the engine gave."""
    for folder in sys.argv[1:]:
        try:
            result = {name: held.data for name, held in load(folder).named_parameters(remove_duplicate=False)}
        except Exception:
            result = traceback.format_exc()
        torch.save(result, f"{folder}.pt")

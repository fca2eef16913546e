"""The MoE layers that can be timed. A library is imported only by the process that times it."""

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

import torch

from benchmarks.contenders.interface import Layer
from benchmarks.isolation import UnsupportedError
from benchmarks.problem import Problem


@functools.cache
def package_version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} {getattr(sys.modules.get(package), '__version__', 'of unknown version')}"


@dataclass(frozen=True)
class Contender:
    name: str
    adapter: str  # the module here whose class `Adapter` is the layer
    package: str  # that it is installed from
    formats: tuple[str, ...] = ("nvfp4", "mxfp4")
    arguments: Mapping[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    tolerance: float = 0.02
    packs_on_host: bool = False
    separate_products: bool = True

    @property
    def router(self) -> str:
        return str(self.arguments.get("router", "softmax"))

    @property
    def version(self) -> str:
        return package_version(self.package)

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.adapter}")

    def build(self, problem: Problem) -> Layer:
        if problem.shape.format not in self.formats:
            raise UnsupportedError(f"it does not take {problem.shape.format} weights")
        layer: Layer = self.load().Adapter(problem, **self.arguments)
        return layer


_nybble = functools.partial(
    Contender, adapter="nybble_moe", package="nybble", packs_on_host=True, separate_products=False
)
_FP8_TOLERANCE = 0.1

CONTENDERS = {
    contender.name: contender
    for contender in (
        _nybble("nybble"),
        Contender("humming", "humming_moe", "humming-kernels"),
        Contender("triton_kernels", "triton_kernels_moe", "vllm", ("mxfp4",)),
        _nybble("nybble-fp8", formats=("mxfp4",), arguments={"activations": "fp8"}, tolerance=_FP8_TOLERANCE),
        Contender(
            "humming-fp8",
            "humming_moe",
            "humming-kernels",
            ("mxfp4",),
            {"fp8": True},
            tolerance=_FP8_TOLERANCE,
        ),
        Contender("marlin", "marlin_moe", "vllm"),
        Contender("torch-bf16", "torch_moe", "torch"),
        _nybble("nybble-fp16", dtype=torch.float16),
        _nybble("nybble-sigmoid", arguments={"router": "sigmoid"}),
    )
}
DEFAULT_CONTENDERS = [name for name in CONTENDERS if name not in ("nybble-fp16", "nybble-sigmoid")]

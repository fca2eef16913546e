"""Times nybble's dense FP4 linear layer beside torch's bf16 one."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.contenders import package_version
from benchmarks.isolation import Record, run_jobs
from benchmarks.options import make_parser, positive
from benchmarks.timing import Method, checked_rows, device_name, judge, random_input, time_calls
from benchmarks.weights import Matrices, fp4_bytes, random_matrices

# Each contender's library, and the format of the weights that it is given.
CONTENDERS = {
    "nybble-nvfp4": ("nybble", "nvfp4"),
    "nybble-mxfp4": ("nybble", "mxfp4"),
    "torch-bf16": ("torch", "mxfp4"),
}
SIZES = ((4096, 4096), (14336, 4096))

_TOLERANCE = 0.01

_Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class LinearJob:
    name: str
    sizes: Sequence[tuple[int, int]]  # outputs and inputs
    tokens: Sequence[int]
    method: Method
    device: torch.device
    _built: dict[tuple[int, int], tuple[Matrices, list[_Layer]]] = field(default_factory=dict)

    def cells(self) -> list[Record]:
        return [self._cell(size, tokens) for size in self.sizes for tokens in self.tokens]

    def prepare(self) -> None:
        for size in self.sizes:
            self._layers(size)
        self._measure_cell(self.sizes[0], self.tokens[0])  # pays for the libraries' first use

    def measure(self, cell: Record) -> Iterator[Record]:
        outputs, inputs = map(int, cell["shape"].split("x"))
        yield self._measure_cell((outputs, inputs), cell["tokens"])

    def _layers(self, size: tuple[int, int]) -> tuple[Matrices, list[_Layer]]:
        if size not in self._built:
            _, format = CONTENDERS[self.name]
            weight = random_matrices(format, 1, *size, False, torch.Generator(self.device).manual_seed(0))
            sets = self.method.sets(self._weight_bytes(size))
            self._built[size] = weight, [self._build(weight) for _ in range(sets)]
        return self._built[size]

    def _cell(self, size: tuple[int, int], tokens: int) -> Record:
        shape = "x".join(map(str, size))
        return {"layer": "linear", "shape": shape, "skew": 0.0, "tokens": tokens, "contender": self.name}

    def _weight_bytes(self, size: tuple[int, int]) -> int:
        library, format = CONTENDERS[self.name]
        return 2 * size[0] * size[1] if library == "torch" else fp4_bytes(format, size[0] * size[1])

    def _build(self, weight: Matrices) -> _Layer:
        if CONTENDERS[self.name][0] == "torch":
            return functools.partial(torch.nn.functional.linear, weight=weight.values()[0].bfloat16())
        layers = importlib.import_module("nybble.torch")
        parts = weight.format, weight.codes[0], weight.scales[0], weight.global_scales
        layer: _Layer = layers.Linear(layers.QuantizedWeight(*parts))
        return layer

    def _measure_cell(self, size: tuple[int, int], tokens: int) -> Record:
        outputs, inputs = size
        weight, layers = self._layers(size)
        x = random_input(tokens, inputs, torch.bfloat16, self.device)
        operations = 2 * tokens * outputs * inputs
        # Where there are too few calls to reach every set, their outputs are large enough to clear the cache.
        count = self.method.calls(self._weight_bytes(size), operations)
        if count > len(layers):
            count -= count % len(layers)
        calls = [functools.partial(layers[index % len(layers)], x) for index in range(count)]
        rows = checked_rows(tokens, self.device)
        expected = x[rows].float() @ weight.values()[0].T
        return {
            **self._cell(size, tokens),
            "device": device_name(self.device),
            "version": package_version(CONTENDERS[self.name][0]),
            "calls": count,
            "bytes": fp4_bytes(weight.format, outputs * inputs),
            "operations": operations,
            **judge(time_calls(calls, self.method, self.device), rows, expected, _TOLERANCE),
        }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=positive, nargs=2, action="append", metavar=("OUTPUTS", "INPUTS"))
    options = parser.parse_args()
    sizes = [(outputs, inputs) for outputs, inputs in options.size or SIZES]
    jobs = [LinearJob(name, sizes, options.tokens, options.method, options.device) for name in CONTENDERS]
    run_jobs(jobs, options.results, options.patience)


if __name__ == "__main__":
    main()

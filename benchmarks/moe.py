"""Times the whole MoE layer, from router logits to combined output, beside other libraries'."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.contenders import CONTENDERS, DEFAULT_CONTENDERS, Contender
from benchmarks.contenders.interface import Layer, RememberedSteps
from benchmarks.isolation import Record, describe_failure, run_jobs
from benchmarks.options import make_parser, positive
from benchmarks.problem import SHAPES, Problem, Shape, parse_shape
from benchmarks.routings import rotating_logits
from benchmarks.timing import Call, Method, checked_rows, device_name, judge, random_input, settle, time_calls


@dataclass
class MoeJob:
    contender: Contender
    shapes: Sequence[Shape]
    routings: Sequence[tuple[float, int]]  # skew and tokens
    method: Method
    device: torch.device
    _built: dict[Shape, tuple[Problem, list[Layer]]] = field(default_factory=dict)
    _build_failures: dict[Shape, Record] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.contender.name

    def cells(self) -> list[Record]:
        routings = sorted(self.routings, key=lambda routing: routing[1])
        return [self._cell(shape, *routing) for shape in self.shapes for routing in routings]

    def prepare(self) -> None:
        self.contender.load()
        shapes = [shape for shape in self.shapes if shape.format in self.contender.formats]
        for shape in shapes if self.contender.packs_on_host else []:
            self._layers(shape)
        if shapes:  # pays for the libraries' first use
            list(self.measure(self._cell(shapes[0], *self.routings[0])))
        self._build_failures.clear()  # memory may be short while every contender gets ready
        self._release()

    def measure(self, cell: Record) -> Iterator[Record]:
        shape = next(shape for shape in self.shapes if shape.name == cell["shape"])
        if shape not in self._build_failures:
            try:
                self._layers(shape)
            except Exception as error:
                self._build_failures[shape] = describe_failure(error)
                settle(self.device)
        if shape in self._build_failures:
            yield cell | self._build_failures[shape]
        else:
            if self.device.type == "cuda" and cell["tokens"] == min(tokens for _, tokens in self.routings):
                time.sleep(self.method.rest_seconds)
            yield from self._measure_cell(*self._layers(shape), cell["skew"], cell["tokens"])

    def _release(self) -> None:
        """The GPU cannot hold every contender's every layer, so only those that are slow to build stay."""
        if not self.contender.packs_on_host:
            self._built.clear()
        settle(self.device)

    def _cell(self, shape: Shape, skew: float, tokens: int) -> Record:
        return {"layer": "moe", "shape": shape.name, "skew": skew, "tokens": tokens, "contender": self.name}

    def _layers(self, shape: Shape) -> tuple[Problem, list[Layer]]:
        if shape not in self._built:
            self._release()
            problem = Problem(shape, self.device)
            sets = self.method.sets(shape.experts * shape.expert_bytes)
            self._built[shape] = problem, [self.contender.build(problem) for _ in range(sets)]
        return self._built[shape]

    def _measure_cell(
        self, problem: Problem, layers: list[Layer], skew: float, tokens: int
    ) -> Iterator[Record]:
        """A result for each of the contender's variants, then the fastest again with its products' time."""
        shape, contender = problem.shape, self.contender
        x = random_input(tokens, shape.hidden, contender.dtype, self.device)
        logits, touched = rotating_logits(shape, tokens, skew, len(layers), self.method, self.device)
        rows = checked_rows(tokens, self.device)
        expected = problem.reference(x[rows], logits[-1][rows], contender.router)
        cell = self._cell(shape, skew, tokens) | {
            "device": device_name(self.device),
            "version": contender.version,
            "calls": len(logits),
            "experts_touched": touched,
            "bytes": touched * shape.expert_bytes,
            "operations": shape.operations(tokens),
        }

        results: list[Record] = []
        calls = {}
        for variant in layers[0].variants(tokens):
            calls[variant] = [
                functools.partial(layers[index % len(layers)], x, routing, variant)
                for index, routing in enumerate(logits)
            ]
            try:
                timing = time_calls(calls[variant], self.method, self.device)
                result = judge(timing, rows, expected, contender.tolerance)
            except Exception as error:
                result = describe_failure(error)
                settle(self.device)
            results.append(cell | {"variant": variant} | result)
            yield results[-1]

        right = [result for result in results if result["status"] == "ok"]
        if right and contender.separate_products and skew == 0:
            best = min(right, key=lambda result: result["microseconds"])
            try:
                best["products_microseconds"] = self._time_products(calls[best["variant"]])
            except Exception as error:
                best["products_reason"] = describe_failure(error)["reason"]
                settle(self.device)
            yield best

    def _time_products(self, calls: Sequence[functools.partial[torch.Tensor]]) -> float:
        """The time with every other step skipped: a bound that no choice of glue could beat."""
        products: list[Call] = [functools.partial(call, RememberedSteps()) for call in calls]
        for call in products:
            call()
        return time_calls(products, self.method, self.device).microseconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=DEFAULT_CONTENDERS)
    parser.add_argument(
        "--shapes",
        type=parse_shape,
        nargs="+",
        default=list(SHAPES.values()),
        help=f"{', '.join(SHAPES)}, or FORMAT:HIDDEN:WIDTH:EXPERTS:TOP_K",
    )
    parser.add_argument(
        "--skew", type=float, help="also time routing in which an expert's share goes as its rank^-SKEW"
    )
    parser.add_argument("--skew-tokens", type=positive, nargs="+", help="default: the same as --tokens")
    options = parser.parse_args()

    routings = [(0.0, tokens) for tokens in options.tokens]
    if options.skew:
        routings += [(options.skew, tokens) for tokens in options.skew_tokens or options.tokens]
    jobs = [
        MoeJob(CONTENDERS[name], options.shapes, routings, options.method, options.device)
        for name in options.contenders
    ]
    run_jobs(jobs, options.results, options.patience)


if __name__ == "__main__":
    main()

"""Times DeepSeek-V4's mHC post, pre and RMSNorm as one step, beside SGLang's kernels and torch.compile."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks.contenders import package_version
from benchmarks.contenders.mhc import CONTENDERS, MIXES, STREAMS, Inputs, Outputs, Step, Weights, plain
from benchmarks.isolation import Record, describe_failure, run_jobs
from benchmarks.options import make_parser, positive
from benchmarks.timing import QUICK, Method, checked_rows, device_name, judge, settle, time_calls

TOKENS = (1, 8, 32, 384, 8192)

# Every call has weights of its own. At hidden 4096 this many make 400 MB, and over a millisecond's work.
_MOST_CALLS = 256


def random_call(tokens: int, hidden: int, seed: int, device: torch.device) -> tuple[Inputs, Weights]:
    generator = torch.Generator(device).manual_seed(seed)
    normal = functools.partial(torch.randn, device=device, generator=generator)
    inputs = Inputs(
        normal(tokens, hidden, dtype=torch.bfloat16),
        normal(tokens, STREAMS, hidden, dtype=torch.bfloat16),
        2 * normal(tokens, STREAMS, 1).sigmoid(),
        (2 * normal(tokens, STREAMS, STREAMS)).softmax(-1),
    )
    projection = normal(MIXES, STREAMS * hidden) / (STREAMS * hidden) ** 0.5
    return inputs, Weights(projection, 1 + normal(3) / 4, normal(MIXES), (1 + normal(hidden) / 4).bfloat16())


@dataclass
class MhcJob:
    """One token count, because the peers compile for each, and jobs get ready side by side."""

    contender: str
    hidden: int
    tokens: int
    method: Method
    device: torch.device

    @property
    def name(self) -> str:
        return f"{self.contender}, hidden {self.hidden}, {self.tokens} token(s)"

    def cells(self) -> list[Record]:
        shape = f"hidden {self.hidden}"
        return [
            {"layer": "mhc", "shape": shape, "skew": 0.0, "tokens": self.tokens, "contender": self.contender}
        ]

    def prepare(self) -> None:
        list(self._measure(self.cells()[0], QUICK))
        settle(self.device)

    def measure(self, cell: Record) -> Iterator[Record]:
        return self._measure(cell, self.method)

    @functools.cached_property
    def _variants(self) -> dict[str, Step]:
        return CONTENDERS[self.contender].variants()

    def _measure(self, cell: Record, method: Method) -> Iterator[Record]:
        variants = self._variants
        # The streams and one more row are read and written in bf16, and the projection is read in float32.
        call_bytes = (2 * 2 * (STREAMS + 1) * self.tokens + 4 * MIXES * STREAMS) * self.hidden
        operations = 2 * self.tokens * MIXES * STREAMS * self.hidden
        count = dataclasses.replace(method, most_calls=_MOST_CALLS).calls(call_bytes, operations)
        calls = [random_call(self.tokens, self.hidden, seed, self.device) for seed in range(count)]
        cell = cell | {
            "device": device_name(self.device),
            "version": package_version(CONTENDERS[self.contender].package),
            "calls": count,
            "bytes": call_bytes,
            "operations": operations,
        }
        for variant, step in variants.items():
            try:
                result = self._time(step, calls, method)
            except Exception as error:
                result = describe_failure(error)
                settle(self.device)
            yield cell | {"variant": variant} | result

    def _time(self, step: Step, calls: Sequence[tuple[Inputs, Weights]], method: Method) -> Record:
        """A result's fields, for the worst of the last call's four outputs."""
        kept: dict[int, Outputs] = {}  # or the next call would write to the same memory, still in the cache

        def call(index: int) -> torch.Tensor:
            kept[index] = step(*calls[index])
            return kept[index][-1]

        timing = time_calls([functools.partial(call, i) for i in range(len(calls))], method, self.device)
        rows = checked_rows(self.tokens, self.device)
        inputs, weights = calls[-1]
        expected = plain(Inputs(*(part[rows] for part in inputs)), weights, torch.float64)
        tolerance = CONTENDERS[self.contender].tolerance
        results: list[Record] = [
            judge(dataclasses.replace(timing, output=output), rows, exact, tolerance)
            for output, exact in zip(kept[len(calls) - 1], expected, strict=True)
        ]
        return max(results, key=lambda result: result.get("error", torch.inf))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--hidden", type=positive, nargs="+", default=[4096])
    parser.set_defaults(tokens=TOKENS)
    options = parser.parse_args()
    jobs = [
        MhcJob(contender, hidden, tokens, options.method, options.device)
        for contender in options.contenders
        for hidden in options.hidden
        for tokens in options.tokens
    ]
    run_jobs(jobs, options.results, options.patience)


if __name__ == "__main__":
    main()

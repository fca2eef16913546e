"""Random FP4 layers for nybble.torch, and what they should compute, in plain float32 torch on the host."""

import math
from dataclasses import dataclass

import pytest
import torch

from checkpoints import quantizers
from nybble import _core
from nybble.torch import MoE, QuantizedWeight

EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 192, 160, 3
TOLERANCES = {"cpu": 0.02, "cuda": 0.005}  # relative L2 error; the CPU's activations are int8
FLOAT16_TOLERANCE = 0.001
FP8_TOLERANCE = 0.07  # against exact activations


def _device(name, needs_hopper=False):
    reason = _core.why_unavailable(name)
    if name == "cuda" and not reason and not torch.cuda.is_available():
        reason = "torch cannot use a GPU"
    if needs_hopper and not reason and torch.cuda.get_device_capability() != (9, 0):
        reason = "the test needs a Hopper GPU"
    return pytest.param(
        name, marks=pytest.mark.skipif(bool(reason), reason=f"{name} is not available: {reason}")
    )


on_each_device = pytest.mark.parametrize("device", [_device("cpu"), _device("cuda")])
on_cuda = pytest.mark.parametrize("device", [_device("cuda")])
on_hopper = pytest.mark.parametrize("device", [_device("cuda", needs_hopper=True)])


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def moved(arguments, device):
    """A dict of arguments, with its tensors on `device`."""
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def misaligned(values):
    """Views of equal values: one that starts an element late, and one with an element between its rows."""
    rows, row = values.shape[:1].numel(), values.shape[1:].numel()
    late = values.new_empty(values.numel() + 1)[1:].view(values.shape)
    spaced = values.new_empty(rows, row + 1)[:, :row].view(values.shape)
    return late.copy_(values), spaced.copy_(values)


def compile_for(device, function):
    """On the CPU, inductor would spend its time in the C++ compiler."""
    how = {"options": {"compile_threads": 1}} if device == "cuda" else {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, dynamic=True, **how)


def assert_graph_replays(function, *input_sets):
    """It is captured on zeros, without a call before, and must then write every byte of its outputs."""
    static = [torch.zeros_like(tensor) for tensor in input_sets[0]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [output.view(torch.uint8) for output in function(*static)]
    for tensors in input_sets:
        for target, source in zip(static, tensors, strict=True):
            target.copy_(source)
        for output in outputs:
            output.fill_(0xFF)
        graph.replay()
        for index, (output, expected) in enumerate(zip(outputs, function(*tensors), strict=True)):
            assert torch.equal(output, expected.view(torch.uint8)), f"output {index}"


def gpu_launches(call):
    """The names of the kernels, copies and fills that a second call puts on the GPU."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(acc_events=True) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def inputs(tokens, device, seed=0):
    """x and router logits."""
    x = random(tokens, HIDDEN, seed=seed).bfloat16()
    return x.to(device), random(tokens, EXPERTS, seed=seed + 1).to(device)


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.float().cpu() - expected).norm() <= TOLERANCES[actual.device.type] * expected.norm()


@dataclass
class Weights:
    format: str
    codes: torch.Tensor
    scales: torch.Tensor  # uint8
    global_scales: torch.Tensor | None
    values: torch.Tensor

    @classmethod
    def random(cls, format, experts, rows, columns, seed):
        """Every expert has a global scale of its own."""
        sizes = torch.linspace(0.5, 2, experts).roll(seed)[:, None, None] / math.sqrt(columns)
        parts = [
            getattr(quantizers, format)(plain) for plain in random(experts, rows, columns, seed=seed) * sizes
        ]
        return cls(
            format,
            torch.stack([part.codes for part in parts]),
            torch.stack([part.scales.view(torch.uint8) for part in parts]),
            torch.stack([part.global_scale for part in parts]) if format == "nvfp4" else None,
            torch.stack([part.values() for part in parts]),
        )

    def on(self, device, experts=slice(None)):
        parts = [self.codes, self.scales] + ([] if self.global_scales is None else [self.global_scales])
        return QuantizedWeight(self.format, *(part[experts].to(device) for part in parts))


class Experts:
    def __init__(self, format="nvfp4", count=EXPERTS, seed=10):
        self.gate = Weights.random(format, count, WIDTH, HIDDEN, seed)
        self.up = Weights.random(format, count, WIDTH, HIDDEN, seed + 1)
        self.down = Weights.random(format, count, HIDDEN, WIDTH, seed + 2)

    def on(self, device, experts=slice(None)):
        return tuple(weights.on(device, experts) for weights in (self.gate, self.up, self.down))

    def layer(self, device, **options):
        return MoE(*self.on(device), top_k=TOP_K, **options)

    def outputs(self, x, activation="silu", limit=None, gate_bias=None, up_bias=None, down_bias=None):
        """[experts, tokens, hidden]"""

        def project(values, weights, bias):
            return values @ weights.values.mT + (0 if bias is None else bias[:, None])

        x = x.float().cpu()
        limit = limit or (7 if activation == "gpt-oss" else math.inf)
        gate = project(x, self.gate, gate_bias).clamp(max=limit)
        up = project(x, self.up, up_bias).clamp(-limit, limit)
        hidden = (
            gate * gate.sigmoid() * up if activation == "silu" else gate * (1.702 * gate).sigmoid() * (up + 1)
        )
        return project(hidden, self.down, down_bias)

    def expected(self, x, ids, weights, **options):
        shares = torch.stack([(weights * (ids == expert)).sum(1) for expert in range(len(self.gate.values))])
        return (shares[..., None] * self.outputs(x, **options)).sum(0)


def route(logits, router="softmax", renormalize=True, routing_scale=1, selection_bias=0):
    """Ids and weights."""
    logits = logits.float().cpu()
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt-softplus": torch.nn.functional.softplus(logits).sqrt(),
    }[router]
    ids = (scores + selection_bias).argsort(dim=1, descending=True, stable=True)[:, :TOP_K]
    weights = scores.gather(1, ids)
    return ids, routing_scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights)

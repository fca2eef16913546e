"""Router logits for a run of calls that never finds its experts in the cache."""

import math

import torch

from benchmarks.problem import Shape
from benchmarks.timing import Method


def rotating_logits(
    shape: Shape, tokens: int, skew: float, sets: int, method: Method, device: torch.device
) -> tuple[torch.Tensor, float]:
    """Logits [calls, tokens, experts], call i being for weight set i % sets, and the mean experts touched."""
    generator = torch.Generator(device).manual_seed(tokens)
    sample = _touched(_draw((2, tokens, shape.experts), skew, generator), shape.top_k)
    typical = int(sample.sum()) / len(sample)
    calls = method.calls(typical * shape.expert_bytes, shape.operations(tokens))
    rounds = max(math.ceil(calls / sets), round(shape.experts / typical))

    logits = _draw((rounds, sets, tokens, shape.experts), skew, generator)
    touched = _touched(logits, shape.top_k)
    counts = touched.sum(-1, keepdim=True)
    # Renaming experts leaves a routing as likely as it was. Each call gets those that have waited longest.
    places = torch.where(touched, touched.cumsum(-1), counts + (~touched).cumsum(-1))
    queue = torch.randperm(shape.experts, device=device, generator=generator)
    names = queue[(places + counts.cumsum(0) - counts) % shape.experts]
    renamed = torch.empty_like(logits).scatter_(-1, names[..., None, :].expand_as(logits), logits)
    return renamed.flatten(0, 1), float(counts.float().mean())


def _draw(size: tuple[int, ...], skew: float, generator: torch.Generator) -> torch.Tensor:
    units = torch.rand(size, device=generator.device, generator=generator)
    if skew == 0:
        return 4 * units - 2
    # The top k of log-probabilities plus Gumbel noise are k draws without replacement.
    ranks = torch.arange(1, size[-1] + 1, device=generator.device)
    return -(-units.clamp(min=1e-30).log()).log() - skew * ranks.log()


def _touched(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """[..., tokens, experts] → whether any token takes each expert, [..., experts]."""
    touched = torch.zeros_like(logits[..., 0, :], dtype=torch.bool)
    return touched.scatter_(-1, logits.topk(top_k).indices.flatten(-2), True)

"""Has running servers score the same passages, and compares their log-probabilities and perplexities."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import servers
from benchmarks.report import markdown_table
from nybble._eval.passages import cut_passages, read_corpus
from nybble._text.tokenizer import Tokenizer

_DECODED_TOKENS = 32
_LOWEST = -9999  # what servers send for a log-probability that is not finite

Passages = list[list[int]]
Logprobs = list[list[float]]  # [passages, tokens]


class Decoding(NamedTuple):
    """Prompts never reach the kernels and graphs of few tokens, which are the ones that decoding times."""

    drawn: Logprobs
    as_prompt: Logprobs  # of the same tokens


class Scores(NamedTuple):
    """A server gets the passages one at a time, and then all together."""

    alone: Logprobs
    together: Logprobs
    decoding_alone: Decoding
    decoding_together: Decoding


def read_passages(data: Path, checkpoint: Path, count: int, length: int) -> Passages:
    """Those of `nybble eval perplexity`. Only the tokenizer is read, so the architecture may be any."""
    return cut_passages(read_corpus(data, []), Tokenizer(checkpoint), count, length)


def score(url: str, passages: Passages) -> Scores:
    sizes = 1, len(passages)
    alone, together = (_score_prompts(url, passages, at_once) for at_once in sizes)
    return Scores(alone, together, *(_decode(url, passages, at_once) for at_once in sizes))


def _complete(url: str, prompts: Passages, at_once: int, **fields: Any) -> list[dict[str, Any]]:
    choices = []
    for start in range(0, len(prompts), at_once):
        body = {"prompt": prompts[start : start + at_once], "logprobs": 1, **fields}
        reply = json.loads(servers.post(url, "/v1/completions", body))
        choices += sorted(reply["choices"], key=lambda choice: choice["index"])
    return choices


def _logprobs(choice: dict[str, Any], count: int, wanted: slice) -> list[float]:
    values: list[float] = (choice.get("logprobs") or {}).get("token_logprobs", [])
    if len(values) != count:
        raise servers.NoFigureError(f"a reply has {len(values)} log-probabilities, not {count}")
    if not all(value is not None and value > _LOWEST for value in values[wanted]):
        raise servers.NoFigureError("a log-probability is not finite")
    return values[wanted]


def _score_prompts(url: str, prompts: Passages, at_once: int) -> Logprobs:
    """Of every token but the first."""
    # Not with return_token_ids, which makes vLLM 0.36 leave the prompt's out.
    choices = _complete(url, prompts, at_once, echo=True, max_tokens=1, temperature=0, ignore_eos=True)
    return [_logprobs(choice, len(prompts[0]) + 1, slice(1, -1)) for choice in choices]


def _decode(url: str, passages: Passages, at_once: int) -> Decoding:
    """Two servers' replies soon part, so each is held against its own server's reading of it."""
    half = len(passages[0]) // 2
    prompts, count = [passage[:half] for passage in passages], min(half, _DECODED_TOKENS)
    # Sampled, since a greedy token's log-probability is often too near 0 to show an error.
    sampling = {"temperature": 1, "seed": 0, "max_tokens": count, "ignore_eos": True}
    choices = _complete(url, prompts, at_once, return_token_ids=True, **sampling)
    drawn = [_logprobs(choice, count, slice(None)) for choice in choices]
    texts = [prompt + choice["token_ids"] for prompt, choice in zip(prompts, choices, strict=True)]
    return Decoding(drawn, [row[-count:] for row in _score_prompts(url, texts, 1)])


def _comparisons(results: dict[str, Scores]) -> Iterator[tuple[str, str, Logprobs, Logprobs]]:
    for earlier, later in itertools.combinations(results, 2):
        yield f"{later}, prompts", f"{earlier}, prompts", results[later].alone, results[earlier].alone
    for name, scores in results.items():
        yield f"{name}, prompts together", "its own prompts", scores.together, scores.alone
        yield f"{name}, decoding", "its own prompts", *scores.decoding_alone
        yield f"{name}, decoding together", "its own prompts", *scores.decoding_together


def _differences(first: Logprobs, second: Logprobs) -> list[str]:
    distances = np.abs(np.subtract(first, second))
    figures = distances.mean(), *np.quantile(distances, [0.5, 0.99, 1])
    return [str(distances.size), *(f"{figure:.4f}" for figure in figures)]


def print_tables(results: dict[str, Scores]) -> None:
    perplexities = {name: float(np.exp(-np.mean(scores.alone))) for name, scores in results.items()}
    rows = [
        [name, f"{own:.4f}", *(f"{own / other:.4f}" for other in perplexities.values())]
        for name, own in perplexities.items()
    ]
    print("", markdown_table(["Server", "Perplexity", *(f"Over {name}" for name in results)], rows), sep="\n")
    headings = ["Log-probabilities of", "Against", "Tokens", "Mean distance", "Median", "99%", "Largest"]
    rows = [
        [subject, other, *_differences(first, second)]
        for subject, other, first, second in _comparisons(results)
    ]
    print("", markdown_table(headings, rows), sep="\n")

"""Perplexity, and how far a model's predictions are from a reference's."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from nybble._core import Error
from nybble._eval import intervals
from nybble._eval.model import LocalModel
from nybble._eval.passages import cut_passages
from nybble._eval.reference import Logits, reference_logits
from nybble._terminal import progress_bar

_Values = npt.NDArray[np.float64]
# Each figure, for every predicted token.
_Scores = dict[str, _Values]

# Bounds the copies in double precision, which a small divergence needs.
_ROWS_AT_ONCE = 16


def evaluate(
    model: LocalModel,
    text: str,
    *,
    count: int,
    length: int,
    reference: LocalModel | None,
    reference_file: Path | None,
) -> dict[str, Any]:
    passages = cut_passages(text, model.codec.tokenizer, count, length)
    length = len(passages[0])
    context = length + 1  # The engine keeps room for a token of output.
    report = model.describe(context)
    if reference:
        _check_comparable(model, reference, text, passages)
    scores = []
    with (
        reference_logits(reference, passages, reference_file) if reference else nullcontext() as expected,
        model.load(context, max_num_seqs=1) as engine,
        progress_bar("Passages") as progress,
    ):
        for index, passage in enumerate(passages):
            scores.append(score(passage, engine.logits(passage), expected(index) if expected else None))
            progress(index + 1, len(passages))
    return {
        **report,
        "passages": len(passages),
        "passage_tokens": length,
        "predicted_tokens": len(passages) * (length - 1),
        "reference": reference.describe(context) if reference else None,
        **summarize(scores),
    }


def _check_comparable(model: LocalModel, reference: LocalModel, text: str, passages: list[list[int]]) -> None:
    names = f"{model.settings.model} and the reference {reference.settings.model}"
    if model.vocabulary != reference.vocabulary:
        raise Error(f"{names} have vocabularies of {model.vocabulary} and {reference.vocabulary} tokens")
    if (formats := reference.describe(len(passages[0]) + 1)["weight_formats"]) != ["bf16"]:
        warnings.warn(
            f"the reference {reference.settings.model} has {' and '.join(formats)} weights, so the figures "
            "leave out what quantising those cost: name the plain model with --reference",
            stacklevel=1,
        )
    if cut_passages(text, reference.codec.tokenizer, len(passages), len(passages[0])) != passages:
        raise Error(f"{names} tokenise the text differently")


def score(passage: Sequence[int], logits: Logits, expected: Logits | None) -> _Scores:
    """Every token but the first is predicted from those before it."""
    targets = np.array(passage[1:])
    parts = []
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(targets)))
        parts.append(_score_rows(targets[rows], logits[rows], None if expected is None else expected[rows]))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _score_rows(targets: npt.NDArray[np.int64], logits: Logits, expected: Logits | None) -> _Scores:
    of_targets = np.arange(len(targets)), targets
    logprobs = _log_softmax(logits, "model")
    if expected is None:
        return {"loss": -logprobs[of_targets]}
    expected_logprobs = _log_softmax(expected, "reference")
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return {
        "loss": -logprobs[of_targets],
        "reference_loss": -expected_logprobs[of_targets],
        "divergence": (np.exp(expected_logprobs) * (expected_logprobs - logprobs)).sum(axis=1),
        "same_top": (logits.argmax(axis=1) == expected.argmax(axis=1)).astype(np.float64),
        "error": errors.astype(np.float64),
    }


def _log_softmax(logits: Logits, owner: str) -> _Values:
    if not np.isfinite(logits).all():
        raise Error(f"the {owner}'s logits are not finite (NaN or infinity): its weights may be corrupt")
    values = logits.astype(np.float64)
    values -= values.max(axis=1, keepdims=True)
    values -= np.log(np.exp(values).sum(axis=1, keepdims=True))
    return values


def summarize(scores: Sequence[_Scores]) -> dict[str, Any]:
    """`scores` has an entry for each passage."""
    figures = {name: np.stack([passage[name] for passage in scores]) for name in scores[0]}
    report = _estimate("perplexity", figures["loss"], np.exp)
    if "reference_loss" not in figures:
        return report
    return {
        **report,
        **_estimate("reference_perplexity", figures["reference_loss"], np.exp),
        # Paired, so the passages' own difficulty drops out of the interval.
        **_estimate("perplexity_ratio", figures["loss"] - figures["reference_loss"], np.exp),
        **_estimate("kl_divergence", figures["divergence"]),
        **_estimate("same_top_token", figures["same_top"]),
        "median_logit_error": float(np.median(figures["error"])),
        "p90_logit_error": float(np.quantile(figures["error"], 0.9)),
    }


def _estimate(name: str, values: _Values, transform: Callable[[float], Any] = float) -> dict[str, Any]:
    """Resamples whole passages, because the tokens of one are not independent."""
    interval = intervals.of_mean(values.mean(axis=1))
    return {
        name: float(transform(values.mean())),
        f"{name}_interval": interval and [float(transform(bound)) for bound in interval],
    }

"""What generation returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class TokenLogprobs:
    """Under the model's own distribution: before bias, penalties, temperature and filters."""

    logprob: float
    top: dict[int, float]
    """The likeliest token ids at that position, best first."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The output for one prompt or, when streaming, the part of it that one token adds."""

    text: str
    """Without special tokens. Empty if the model has no tokenizer."""
    token_ids: list[int]
    """Ends with the stop token, if one ended the output."""
    prompt_token_ids: list[int] = field(repr=False)
    finish_reason: Literal["stop", "length"] | None
    """None for every part of a stream but the last."""
    logprobs: list[TokenLogprobs] = field(default_factory=list, repr=False)
    """If asked for, one for each of `token_ids`."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list, repr=False)
    """If asked for, one for each token of the prompt but the first. A stream has them in its first part."""


def join(stream: Iterable[Completion]) -> Completion:
    parts = list(stream)
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[entry for part in parts for entry in part.logprobs],
        prompt_logprobs=parts[0].prompt_logprobs,
    )

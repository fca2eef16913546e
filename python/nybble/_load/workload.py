"""What to send and when: random prompts of an exact length, and their times of arrival."""

import itertools
import math
import re

import numpy as np

from nybble._core import Error
from nybble._text.tokenizer import Tokenizer

# Tokens that, written twice, read as two words. Such a token stays whole beside any other.
_WORD_TWICE = re.compile(r" ?([A-Za-z]+) \1")
_ENOUGH_WORDS = 1000
_FITTING_ROUNDS = 20


def token_prompts(
    random: np.random.Generator, count: int, length: int, vocabulary: list[int]
) -> list[list[int]]:
    """Their first tokens differ while the vocabulary lasts, so that a prefix cache gains nothing."""
    tokens = np.array(vocabulary)
    prompts = random.choice(tokens, (count, length))
    prompts[:, 0] = np.resize(random.permutation(tokens), count)
    return [prompt.tolist() for prompt in prompts]


def text_prompts(
    random: np.random.Generator, count: int, length: int, tokenizer: Tokenizer, *, add_special_tokens: bool
) -> list[str]:
    """With `add_special_tokens`, the length includes those that the server will add."""
    length -= len(tokenizer.encode("", add_special_tokens=add_special_tokens))
    if length < 1:
        raise Error("--input-len leaves no room beside the tokenizer's special tokens")
    vocabulary = _plain_tokens(tokenizer)
    return [
        _text_of_length(random, tokens, tokenizer, vocabulary)
        for tokens in token_prompts(random, count, length, vocabulary)
    ]


def arrival_seconds(random: np.random.Generator, count: int, rate: float) -> list[float]:
    """A Poisson process, scaled as vLLM does so that the last request comes at exactly count / rate."""
    if math.isinf(rate):
        return [0.0] * count
    times = random.exponential(size=count).cumsum()
    return [float(time) for time in times * (count / rate / times[-1])]


def _plain_tokens(tokenizer: Tokenizer) -> list[int]:
    """Whole words if the vocabulary has enough of them, and else whatever is made of letters."""
    known_tokens = itertools.takewhile(tokenizer.token_bytes, itertools.count())
    doubled = [tokenizer.decode([token, token]) for token in known_tokens]
    words = [token for token, text in enumerate(doubled) if _WORD_TWICE.fullmatch(text)]
    if len(words) >= _ENOUGH_WORDS:
        return words
    letters = [token for token, text in enumerate(doubled) if text.isascii() and text.isalpha()]
    if not letters:
        raise Error("the tokenizer has no tokens of plain letters to make prompts from")
    return letters


def _text_of_length(
    random: np.random.Generator, tokens: list[int], tokenizer: Tokenizer, vocabulary: list[int]
) -> str:
    """Tokens may merge or split when their text is encoded again, so trim or pad until the count holds."""
    length = len(tokens)
    for _ in range(_FITTING_ROUNDS):
        text = tokenizer.decode(tokens)
        tokens = tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) == length:
            return text
        tokens = tokens[:length] + random.choice(vocabulary, max(0, length - len(tokens))).tolist()
    raise Error(f"found no text of exactly {length} tokens for this tokenizer: leave out --tokenizer")

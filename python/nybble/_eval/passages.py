"""Cuts a text into the runs of tokens that perplexity is measured on."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from nybble._core import Error
from nybble._eval.records import holds_records, read_records
from nybble._files import read_text
from nybble._text.tokenizer import Tokenizer

# Tokenising takes far more memory than the text, so only a generous start of a long one is read.
_CHARACTERS_PER_TOKEN = 32


def read_corpus(path: Path, fields: Sequence[str]) -> str:
    """A text file as it is, or records with a line for each field and an empty line between them."""
    if not holds_records(path):
        if fields:
            raise Error(f"--field needs a file of records, and {path} is read as plain text")
        text = read_text(path).replace("\r", "\n")
    else:
        records = read_records(path, fields or ["text", "question"])
        is_problem = "question" in records[0].fields and "text" not in records[0].fields
        fields = fields or (["question", "answer"] if is_problem else ["text"])
        text = "\n\n".join("\n".join(map(record.text, fields)) for record in records)
    if "\0" in text:
        raise Error(f"{path} is not text: it has NUL characters")
    return text


def cut_passages(text: str, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    """Consecutive and of one length. A text shorter than `length` is one passage."""
    opening = _opening_tokens(tokenizer)
    step = length - len(opening)
    tokens = tokenizer.encode(text[: count * length * _CHARACTERS_PER_TOKEN], add_special_tokens=False)
    if len(tokens) < 2:
        raise Error(f"perplexity needs at least 2 tokens of text, and the data has {len(tokens)}")
    if len(tokens) < count * step:
        count = max(len(tokens) // step, 1)
        warnings.warn(f"the data has only {len(tokens)} tokens, so the passages number {count}", stacklevel=1)
    return [opening + tokens[start : start + step] for start in range(0, count * step, step)]


def _opening_tokens(tokenizer: Tokenizer) -> list[int]:
    """The start token, if the tokenizer adds one: such a model predicts badly without it."""
    plain, marked = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    return marked[:1] if marked[:1] != plain[:1] else []

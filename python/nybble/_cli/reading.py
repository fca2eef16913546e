"""Prompts from standard input."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from nybble._core import Error
from nybble._terminal import note

_MAX_BYTES = 16 << 20


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all() -> str:
    return _decode(sys.stdin.buffer.read(_MAX_BYTES + 1)) if sys.stdin else ""


def read_turns() -> Iterator[str]:
    """One message a line, until the input ends."""
    lines = _typed_lines() if is_interactive() else _piped_lines()
    return (line.rstrip("\n") for line in lines if line.strip())


def _piped_lines() -> Iterator[str]:
    while sys.stdin and (line := sys.stdin.buffer.readline(_MAX_BYTES + 1)):
        yield _decode(line)


def _typed_lines() -> Iterator[str]:
    note("Type a message. Ctrl-C stops a reply, and Ctrl-D leaves.")
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives input() line editing and history.
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # input() would write its prompt among the results.
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    note("")


def _decode(data: bytes) -> str:
    if len(data) > _MAX_BYTES:
        raise Error(f"the prompt on standard input is longer than the limit of {_MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise Error(f"standard input is not UTF-8 text: byte {error.start} is invalid") from error

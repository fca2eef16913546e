"""Compiles constraints for one model."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._constraints import limits
from nybble._constraints.kinds import Constraint, ConstraintError, JsonSchema, Lark, OneOf, Regex, literal
from nybble._constraints.schema import prepare_schema
from nybble._constraints.vocabulary import markup_tokens, spell_tokens
from nybble._core import Error
from nybble._text.codec import TextCodec
from nybble._text.tokenizer import Tokenizer

_TRIAL = Path(__file__).with_name("trial.py")
# Where this process finds llguidance, whatever its directory is later.
_MODULE_PATH = os.pathsep.join(map(os.path.abspath, sys.path))
# For a process that gets no processor time at all, such as a stopped one.
_WAIT_SECONDS = 120
# What a matcher of any grammar soon holds.
_LEAST_SEQUENCE_BYTES = 512 << 10


class GrammarCompiler:
    """Threads may share it. It reads the tokenizer only when first used."""

    def __init__(self, codec: TextCodec, vocabulary: int) -> None:
        self._codec = codec
        self._size = vocabulary
        self._vocabulary: _core.GrammarVocabulary | None = None
        self._indexing = threading.Lock()
        # The latest used come last. Requests that bring one schema together wait for one compilation.
        self._cache: dict[bytes, Future[_core.Grammar]] = {}
        self._caching = threading.Lock()

    def compile(self, constraint: Constraint) -> _core.Grammar:
        """May take seconds, so it is not for an event loop. Raises `ConstraintError`."""
        if not self._codec.has_tokenizer:
            raise ConstraintError(constraint.label, "needs a tokenizer, and the model has none")
        parts, largest = _describe(constraint)
        result: Future[_core.Grammar] = Future()
        with self._caching:
            cached = self._cache[parts] = self._cache.pop(parts, result)
        if cached is result:
            try:
                result.set_result(self._compile(parts, largest))
            except BaseException as error:
                with self._caching:
                    del self._cache[parts]
                result.set_exception(error)
                raise
            self._trim_cache()
        return cached.result()

    def _compile(self, parts: bytes, label: str) -> _core.Grammar:
        with ThreadPoolExecutor(1) as beside:
            indexed = beside.submit(self._index_vocabulary, self._codec.tokenizer)
            trial = self._run_trial(parts, label)
        if "reason" in trial:
            raise ConstraintError(trial["label"], trial["reason"])
        vocabulary = indexed.result()
        try:
            return _core.Grammar(
                vocabulary,
                trial["definition"],
                limits.ROW_ITEMS,
                _LEAST_SEQUENCE_BYTES + trial["bytes"],
            )
        except Error as error:
            raise ConstraintError(label, f"cannot be enforced: {error}") from None

    def _index_vocabulary(self, tokenizer: Tokenizer) -> _core.GrammarVocabulary:
        """The first time, it takes about as long as the slowest trial."""
        with self._indexing:
            if self._vocabulary is None:
                self._vocabulary = _core.GrammarVocabulary(_library(), spell_tokens(tokenizer, self._size))
            return self._vocabulary

    def _run_trial(self, parts: bytes, label: str) -> Any:
        settings = {
            "markup": list(markup_tokens(self._codec.tokenizer, self._size).items()),
            "vocabulary": self._size,
            "row_items": limits.ROW_ITEMS,
            "seconds": limits.COMPILE_SECONDS,
            "bytes": limits.COMPILE_BYTES,
        }
        # With the C locale no large archive is mapped, which would count as memory.
        environment = {"PYTHONPATH": _MODULE_PATH, "LC_ALL": "C", "RUST_BACKTRACE": "0"}
        try:
            trial = subprocess.run(
                [sys.executable, "-S", _TRIAL],
                input=json.dumps(settings).encode() + b"\n" + parts,
                capture_output=True,
                cwd="/",
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is not meant for it.
                timeout=_WAIT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Error(f"{label} needs a process to be compiled in, which did not run: {error}") from error
        if not trial.stdout:  # A program that ignores SIGCHLD sees no exit status.
            raise ConstraintError(label, _why_it_ended(trial))
        return json.loads(trial.stdout)

    def _trim_cache(self) -> None:
        with self._caching:
            sizes = {
                parts: len(parts) + result.result().sequence_bytes
                for parts, result in self._cache.items()
                if result.done()
            }
            while len(sizes) > limits.CACHED_GRAMMARS or sum(sizes.values()) > limits.CACHED_BYTES:
                oldest = next(iter(sizes))
                del sizes[oldest], self._cache[oldest]


def _library() -> str:
    from llguidance import _lib  # Here, so that `import nybble` stays quick.

    return _lib.__file__


def _describe(whole: Constraint) -> tuple[bytes, str]:
    """A line of JSON for each part, and the label of the largest, which takes the blame for a limit."""
    lines: list[bytes] = []
    total, largest = 0, (0, whole.label)
    for name, part in _parts("the whole", whole):
        kind, content = _source(part)
        entry = {"name": name, "label": part.label, "kind": kind, "content": content}
        try:
            line = json.dumps(entry, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        except ValueError as error:  # A lone surrogate, or a number that is not finite.
            raise ConstraintError(part.label, f"is not valid JSON text: {error}") from None
        lines.append(line)
        total += len(line)
        if not isinstance(part, Lark):
            largest = max(largest, (len(line), part.label))
        if total > limits.DEFINITION_BYTES:
            raise limits.too_large(largest[1])
    return b"\n".join(lines), largest[1]


def _parts(name: str, constraint: Constraint) -> Iterator[tuple[str, Constraint]]:
    yield name, constraint
    if isinstance(constraint, Lark):
        for inner in constraint.parts.items():
            yield from _parts(*inner)


def _source(part: Constraint) -> tuple[str, Any]:
    if isinstance(part, JsonSchema):
        return "json_schema", prepare_schema(part)
    if isinstance(part, Regex):
        return "regex", [part.pattern, part.ending, part.barred]
    if isinstance(part, OneOf):
        return "choice", _one_of(part)
    return ("rules", part.rules) if isinstance(part, Lark) else ("grammar", part.text)


def _one_of(part: OneOf) -> str:
    if not part.texts:
        raise ConstraintError(part.label, "is empty, so no text matches it")
    if len(part.texts) + sum(map(len, part.texts)) > limits.DEFINITION_BYTES:
        raise limits.too_large(part.label)
    # As one terminal they cost the parser one item, however many they are.
    return f"start: TEXT\nTEXT: {' | '.join(map(literal, part.texts))}"


def _why_it_ended(trial: "subprocess.CompletedProcess[bytes]") -> str:
    last_words = trial.stderr.decode(errors="replace").strip()[-1000:]
    if trial.returncode == -signal.SIGPROF:
        return f"takes longer to compile than the limit of {limits.COMPILE_SECONDS:g} s"
    if "memory allocation" in last_words or "MemoryError" in last_words:
        return f"needs more memory to compile than the limit of {limits.COMPILE_BYTES >> 20} MiB"
    if trial.returncode == -signal.SIGSEGV:
        return "nests, or refers from one part to the next, too deeply to be compiled"
    last_line = last_words.rpartition("\n")[2]
    return f"could not be compiled: the compiler ended with status {trial.returncode}: {last_line}"

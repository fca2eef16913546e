"""The program that tries to compile one constraint, under the kernel's limits on time, memory and stack.

llguidance's own limits miss some grammars, which take minutes or gigabytes, or overflow the stack and so end
the process. Standard input has lines of JSON: the settings, and then each part of the constraint. Standard
output gets the result. It imports nothing of nybble, so that it starts quickly.
"""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

if __name__ == "__main__":
    # llguidance looks its own version up, which would take longer than all the rest of a usual trial.
    sys.modules["importlib.metadata"] = cast(Any, SimpleNamespace(version=str))

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

# Far less than the thread has that compiles the grammar again.
_STACK_BYTES = 8 << 20
_MAX_LINE_CHARACTERS = 200
_MAX_REASON_CHARACTERS = 1000
_TEMPERATURE = re.compile(r"^\s*[\w-]+\s*\[[^\]\n]*\btemperature\s*=", re.MULTILINE)


class _Refusal(Exception):
    """Its arguments are a label and a reason."""


class _Bytes:
    """Stands in for the model's tokens, which take a second to index: its markup, and then single bytes."""

    bos_token_id = None

    def __init__(self, markup: list[tuple[int, str]], vocabulary: int) -> None:
        self.tokens = (
            [b""] * vocabulary + [b"<|end of the grammar|>"] + [bytes([byte]) for byte in range(256)]
        )
        for token_id, text in markup:
            self.tokens[token_id] = text.encode()
        self.eos_token_id = vocabulary
        self.special_token_ids = [vocabulary, *(token_id for token_id, _ in markup)]

    def __call__(self, text: bytes) -> list[int]:
        return [self.eos_token_id + 1 + byte for byte in text]


def regex_rules(pattern: str, ending: str, tag: str) -> str:
    text = f"/{llguidance.regex_to_lark(pattern, 'dw') or '()'}/"
    if not ending:
        return f"start: {text}"
    if not tag:
        return f"start: TEXT\nTEXT: {text} {json.dumps(ending)}"
    has_tag = f"/(?s:.*)/ {json.dumps(tag)} /(?s:.*)/"
    return f"start: text\ntext[lazy]: ({text} & ~({has_tag})) {json.dumps(ending)}"


def _translate(part: dict[str, Any]) -> dict[str, Any]:
    """Into one of the two forms that llguidance compiles."""
    kind, content = part["kind"], part["content"]
    if kind == "regex":
        content = regex_rules(*content)
    elif kind == "grammar":
        try:
            content = any_to_lark(content)
        except MemoryError:
            raise
        except Exception as error:  # The converter raises nothing more specific.
            raise _Refusal(part["label"], f"is neither GBNF nor Lark: {error}") from error
        if _TEMPERATURE.search(content):
            raise _Refusal(part["label"], "sets a temperature, which only the request can")
    return {"name": part["name"], "json_schema" if kind == "json_schema" else "lark_grammar": content}


def _fault(matcher: llguidance.LLMatcher, end_token: int) -> str:
    """Empty if it has none. It takes a step and goes back, as a draft does."""
    mask = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << end_token)
    if mask and matcher.consume_token(mask.bit_length() - 1):
        matcher.rollback(1)
    # A warning means that something is not enforced.
    fault = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    return fault.removesuffix("\n<non-verbose/>").replace("NoExtensionBias", "no text matches it")


def _compile(job: dict[str, Any], parts: list[dict[str, Any]]) -> dict[str, Any]:
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(job["markup"], job["vocabulary"])))
    limits = llguidance.LLParserLimits(max_items_in_row=job["row_items"], verbose_errors=False)

    def start(definition: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(tokenizer, definition, log_level=0, limits=limits)

    grammars = [_translate(part) for part in parts]
    definition = json.dumps({"grammars": grammars})
    bytes_before = _resident_bytes()
    matcher = start(definition)
    if not (fault := _fault(matcher, tokenizer.eos_token)):
        return {"definition": definition, "bytes": max(_resident_bytes() - bytes_before, 0)}

    for part, grammar in zip(parts[1:], grammars[1:], strict=True):
        if part["kind"] == "rules":  # They do not compile alone.
            continue
        if own_fault := _fault(start(json.dumps({"grammars": [grammar]})), tokenizer.eos_token):
            raise _Refusal(part["label"], f"cannot be enforced: {own_fault}")
    raise _Refusal(parts[0]["label"], f"cannot be enforced: {fault}")


def _resident_bytes() -> int:
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize()


def _shorten(reason: str) -> str:
    """It may quote long lines of the grammar before it comes to the point."""
    lines = [line[:_MAX_LINE_CHARACTERS].rstrip() for line in reason.strip().splitlines()]
    return "\n".join(lines)[:_MAX_REASON_CHARACTERS]


def _main() -> None:
    job, *parts = map(json.loads, sys.stdin.buffer)
    limits = {resource.RLIMIT_AS: job["bytes"], resource.RLIMIT_STACK: _STACK_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # The process has a lower one already.
            resource.setrlimit(kind, (limit, limit))
    # A process inherits which signals are blocked or ignored. This one kills even within native code.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])
    try:
        result = _compile(job, parts)
    except _Refusal as refusal:
        result = {"label": refusal.args[0], "reason": _shorten(refusal.args[1])}
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.write(json.dumps(result))


if __name__ == "__main__":
    _main()

"""Puts a reply's grammar together. A client's text enters it only as a quoted string or as a part."""

from collections.abc import Collection, Iterable
from itertools import pairwise

from nybble._constraints.kinds import Constraint, ConstraintError, Lark, literal
from nybble._constraints.vocabulary import marker, markup_token, markup_tokens
from nybble._text.tokenizer import Tokenizer

# Neither matches a token of markup.
ANYTHING = "/(?s:.*)/"
TEXT = "/(?s:.+)/?"


class GrammarWriter:
    """Each method gives Lark that can stand in a rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.steps = 0  # Spent so far on taking schemas apart, which no time limit covers.
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str, str], str] = {}
        self._parts: dict[str, Constraint] = {}

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", "", body)

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it matches, even if another could go on."""
        return self._define("shortest", "[lazy]", body)

    def part(self, constraint: Constraint) -> str:
        name = f"reply_part_{len(self._parts)}"
        self._parts[name] = constraint
        return f"@{name}"

    def marker(self, spelling: str) -> str:
        """Its token, or its spelling if the tokenizer has none."""
        return marker(self._tokenizer, spelling) if spelling else ""

    def opening(self, spelling: str) -> str:
        """A marker where other text could start too."""
        return self.marker(spelling) if self._is_token(spelling) else self.shortest(literal(spelling))

    def text_through(self, spelling: str) -> str:
        """Any text, and the first such marker."""
        if self._is_token(spelling):
            return f"{TEXT} {self.marker(spelling)}"
        return self.shortest(f"{ANYTHING} {literal(spelling)}")

    def free_text(self, markers: Collection[int], end: str, most_tokens: int | None) -> str:
        """Text among which the tokens `markers` may stand, and then the marker `end`."""
        if most_tokens is not None:
            return self.counted_text(most_tokens, markers, end)
        marked = f"({TEXT} <[{','.join(map(str, markers))}]>)*" if markers else ""
        return f"{marked} {self.text_through(end)}"

    def counted_text(self, most_tokens: int, markers: Collection[int], end: str) -> str:
        """Up to so many tokens of text or of `markers`, and then the marker `end`."""
        if not self._is_token(end):
            raise ConstraintError(
                "thinking.budget_tokens", f"needs a token for {end}, which this model lacks"
            )
        size = self._tokenizer.backend.get_vocab_size()
        barred = sorted(markup_tokens(self._tokenizer, size).keys() - markers)
        spans = [f"{low + 1}-{high - 1}" for low, high in pairwise([-1, *barred, size]) if high - low > 1]
        return f"<[{','.join(spans)}]>{{0,{most_tokens}}} {self.marker(end)}"

    def finish(self, start: str) -> Lark:
        rules = [f"{name}{options}: {body}" for (_, options, body), name in self._names.items()]
        return Lark("\n".join([f"start: {start}", *rules]), self._parts, label="the reply's constraints")

    def _is_token(self, spelling: str) -> bool:
        return markup_token(self._tokenizer, spelling) is not None

    def _define(self, kind: str, options: str, body: str) -> str:
        return self._names.setdefault((kind, options, body), f"{kind}_{len(self._names)}")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def exactly(text: str) -> str:
    return literal(text) if text else ""

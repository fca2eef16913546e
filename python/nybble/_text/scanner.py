"""Finding markers, such as stop strings and tags, in text that arrives in pieces."""

from collections.abc import Sequence


class Scanner:
    """Holds text back only while it could be the start of a marker. No marker may be empty."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._initials = frozenset(marker[0] for marker in markers)
        self._held = ""

    def push(self, text: str) -> tuple[str, str, str]:
        """As `str.partition`: the text before the first marker, that marker if any, and the rest."""
        if not self._held and self._initials.isdisjoint(text):
            return text, "", ""
        text = self.flush() + text
        found = [marker for marker in self._markers if marker in text]
        if found:
            return text.partition(min(found, key=text.index))
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(marker.startswith(tail) for marker in self._markers):
                    self._held = tail
                    return text[:start], "", ""
        return text, "", ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

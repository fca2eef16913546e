"""One streamed reply, read as it arrives. Only times and counts are kept."""

from array import array

import msgspec

_LONGEST_CAUSE = 300


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Failure(msgspec.Struct):
    message: str = ""


class _Event(msgspec.Struct):
    """Names no text, so that the decoder skips it."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: _Failure | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class Reply:
    def __init__(self, sent_at: float) -> None:
        self.sent_at = sent_at
        self.event_times = array("d")  # Of events with choices, even if they have no text: vLLM's rule.
        self.usage = Usage()
        self.failure: str | None = None
        self._partial_line = b""
        self._is_complete = False

    def receive(self, data: bytes, time: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:], time)

    def end(self, time: float) -> None:
        self.receive(b"\n", time)
        if not self.event_times:
            self.fail("the reply had no streamed event with choices")
        elif not self._is_complete:
            self.fail("the stream ended with neither a finish reason nor [DONE]")

    def fail(self, cause: str) -> None:
        """The first cause stands: later ones follow from it."""
        self.failure = self.failure or cause

    def _read_event(self, data: bytes, time: float) -> None:
        try:
            event = _decode_event(data)
        except ValueError:
            if data.strip() == b"[DONE]":
                self._is_complete = True
            elif data.strip():
                self.fail(f"an event is not in OpenAI's form: {error_message(data)}")
            return
        if event.choices:
            self.event_times.append(time)
            if event.choices[0].finish_reason:
                self._is_complete = True
        if event.usage:
            self.usage = event.usage
        if event.error:
            self.fail(f"error in the stream: {error_message(data)}")


def error_message(body: bytes) -> str:
    """The message of an error in OpenAI's form, or else the start of the body, on one line."""
    try:
        error = _decode_event(body).error
    except ValueError:
        error = None
    message = error.message if isinstance(error, _Failure) else error
    return " ".join((message or body.decode(errors="replace")).split())[:_LONGEST_CAUSE]

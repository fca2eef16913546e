"""The turns of `nybble run`, as prompts for the model."""

from collections.abc import Mapping
from typing import Any

from nybble._core import Error
from nybble._terminal import note
from nybble._text.codec import Prompt, TextCodec


class Conversation:
    """Keeps the history of a chat. Without a chat template, each message is plain text to continue."""

    def __init__(self, codec: TextCodec, system: str | None, variables: Mapping[str, Any]) -> None:
        if (system is not None or variables) and not codec.has_chat_template:
            raise Error("--system and --chat-template-kwargs need a chat template, and this model has none")
        self._codec = codec
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._variables = variables
        self._history: list[dict[str, str]] = []

    def prompt(self, message: str, max_model_len: int) -> Prompt:
        """Forgets the oldest turns if that is needed to leave a quarter of the context for the reply."""
        alone = self._encode([], message)
        if len(alone.token_ids) >= max_model_len:
            raise Error(
                f"the prompt has {len(alone.token_ids)} tokens, which leaves no room for a reply "
                f"within the limit of {max_model_len} (max_model_len)"
            )
        while self._history:
            prompt = self._encode(self._history, message)
            if len(prompt.token_ids) <= max_model_len * 3 // 4:
                return prompt
            del self._history[:2]
            note("The context is nearly full, so the oldest turn is forgotten.")
        return alone

    def record(self, message: str, reply: str) -> None:
        if self._codec.has_chat_template:
            self._history += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]

    def _encode(self, history: list[dict[str, str]], message: str) -> Prompt:
        if not self._codec.has_chat_template:
            return self._codec.encode(message)
        messages = [*self._system, *history, {"role": "user", "content": message}]
        return self._codec.encode_chat(messages, self._variables)

"""Everything that generation needs from a checkpoint's text files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from nybble._core import Error
from nybble._files import Snapshot
from nybble._text.chat_template import REASONING_MARKERS, ChatTemplate, find_source, given_source
from nybble._text.detokenizer import TextStream, open_stream
from nybble._text.formats import find_format
from nybble._text.formats.base import ReplyFormat
from nybble._text.formats.history import normalize
from nybble._text.markup import PromptText
from nybble._text.prompt_encoder import PromptEncoder
from nybble._text.reply import ReplyStart
from nybble._text.tokenizer import FILES as TOKENIZER_FILES
from nybble._text.tokenizer import Tokenizer

FILES = (*TOKENIZER_FILES, "chat_template.jinja", "chat_template.json")

# Text averages about 4. Far above that, a prompt is refused without spending seconds on tokenising it.
_MAX_CHARACTERS_PER_TOKEN = 32
# Tokenising takes about 170 bytes for each token, so a text that may have more is first counted in pieces.
_MAX_TOKENS_AT_ONCE = 1 << 20
_PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    is_chat: bool = False
    start: ReplyStart = field(default_factory=ReplyStart)  # Of the reply, in a chat.


class TextCodec:
    """Takes its files at once, but parses them when first needed: work on token ids alone needs none."""

    def __init__(
        self,
        folder: Path,
        max_tokens: int,
        chat_template: str | None = None,
        model_folder: Path | None = None,
    ) -> None:
        """`chat_template`, a file or the template itself, replaces the folder's.

        `model_folder` has the model's config, if the text files are not its own.
        """
        self._given_source = None if chat_template is None else given_source(chat_template)
        self._files = Snapshot(folder, FILES)
        self._model_files = Snapshot(model_folder or folder, ["config.json"])
        self._folder = folder
        self._max_tokens = max_tokens
        self.has_tokenizer = (folder / "tokenizer.json").exists()

    @property
    def has_chat_template(self) -> bool:
        return self.has_tokenizer and self.format is not None

    def encode(self, text: str) -> Prompt:
        return Prompt(self.token_ids(text, add_special_tokens=True))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        *,
        continue_final_message: bool = False,
    ) -> Prompt:
        if self.format is None:
            raise Error(f"{self._folder} has no chat template, so the model can only complete plain text")
        messages = [normalize(message) for message in messages]
        if continue_final_message:
            text, start = self.format.render_open_turn(messages, variables)
        else:
            text = self.format.render(messages, variables)
            start = self.format.reply_start(text)
        assert isinstance(text, PromptText), "the format lost track of its own markup"
        markup_characters = sum(span[1] - span[0] for span in text.own_spans)
        self._check_length(text, self._prompt_encoder.encode_as_text, markup_characters)
        return Prompt(self._prompt_encoder.encode(text), is_chat=True, start=start)

    def end_of_turn(self) -> list[int]:
        """The tokenizer's end token, which the configs of fine-tuned chat models often lack."""
        token = self.tokenizer.special_tokens.get("eos_token")
        token_id = self.tokenizer.token_id(token) if token else None
        format_tokens = self.format.end_tokens() if self.format else []
        return format_tokens if token_id is None else [token_id, *format_tokens]

    def stream_after(self, prompt: Prompt) -> TextStream:
        if prompt.is_chat and self.format:
            return self.format.text_stream(prompt.start)
        return self.continuation(prompt.token_ids)

    def continuation(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> TextStream:
        if not self.has_tokenizer:
            return _NoText()
        return open_stream(self.tokenizer, token_ids, skip_special_tokens=skip_special_tokens)

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        self._check_length(text, partial(self.tokenizer.encode, add_special_tokens=False))
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_length(self, text: str, encode: Callable[[str], list[int]], spare_tokens: int = 0) -> None:
        """Refuses what is far too long, before it is tokenised whole."""
        is_too_long = len(text) > self._max_tokens * _MAX_CHARACTERS_PER_TOKEN
        # The cuts between pieces add a few tokens.
        most = max(_MAX_TOKENS_AT_ONCE, self._max_tokens * 9 // 8) + spare_tokens
        if not is_too_long and len(text.encode(errors="replace")) > most:
            starts = range(0, len(text), _PIECE_CHARACTERS)
            counts = accumulate(len(encode(text[start : start + _PIECE_CHARACTERS])) for start in starts)
            is_too_long = any(count > most for count in counts)
        if is_too_long:
            raise Error(
                f"the prompt has {len(text)} characters, too many for the model's {self._max_tokens} tokens"
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise Error(f"{self._folder} has no tokenizer.json, so the model takes token ids and not text")
        return Tokenizer(self._files)

    @cached_property
    def template(self) -> ChatTemplate | None:
        tokenizer, found = self.tokenizer, self._given_source or find_source(self._files)
        max_characters = self._max_tokens * _MAX_CHARACTERS_PER_TOKEN
        return ChatTemplate(*found, tokenizer, max_characters) if found else None

    @cached_property
    def format(self) -> ReplyFormat | None:
        """None if the model cannot chat."""
        return find_format(self.tokenizer, self.template, self._model_files)

    @cached_property
    def _prompt_encoder(self) -> PromptEncoder:
        in_template = self.template.markup if self.template else frozenset()
        in_replies = self.format.assistant_markers if self.format else ()
        return PromptEncoder(self.tokenizer, {*in_template, *in_replies, *REASONING_MARKERS})


class _NoText:
    def push(self, token_id: int) -> str:
        return ""

    def finish(self) -> str:
        return ""

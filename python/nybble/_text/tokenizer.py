"""A checkpoint's tokenizer files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from nybble._core import Error
from nybble._files import Snapshot

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

# From here on the library's batch calls are used, which release the GIL but also start its threads.
LONG_TEXT_CHARACTERS = 2048
LONG_TOKEN_COUNT = 2048

# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, folder: Path | Snapshot) -> None:
        files = folder if isinstance(folder, Snapshot) else Snapshot(folder, FILES)
        text = files.text("tokenizer.json")
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise Error(f"{files.folder / 'tokenizer.json'} is not a valid tokenizer: {error}") from error
        # Some files keep these from training, and they would change a prompt without a word.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.config = files.optional_json("tokenizer_config.json")
        # Such as {"eos_token": "<|im_end|>"}.
        self.special_tokens = _special_tokens(files, self.config)
        self.added_tokens: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(
            token_id for token_id, token in self.added_tokens.items() if token.special
        )
        self.possible_markup = frozenset(
            token.content for token in self.added_tokens.values() if _may_be_markup(token)
        )
        # If so, a text is just its tokens' bytes, one after another.
        self.is_byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        check_text(text)
        if len(text) < LONG_TEXT_CHARACTERS:
            return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Ids in the padding of the model's vocabulary give no text."""
        if len(token_ids) < LONG_TOKEN_COUNT:
            return str(self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens))
        return str(self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0])

    def token_bytes(self, token_id: int) -> bytes:
        """One token, which may be part of a character. Empty for an id that the tokenizer lacks."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._bytes[token_id] = self._spell(self.backend.id_to_token(token_id) or "")
        return data

    def is_fallback_byte(self, token_id: int) -> bool:
        """Such as <0xE2>, with which SentencePiece spells a character that it has no token for."""
        return bool(_FALLBACK_BYTE.fullmatch(self.backend.id_to_token(token_id) or ""))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self.backend.token_to_id(token)
        return token_id

    def _spell(self, token: str) -> bytes:
        if self.is_byte_level:
            try:
                return bytes(map(_BYTE_OF.__getitem__, token))
            except KeyError:  # An added token is plain text.
                return token.encode()
        fallback = _FALLBACK_BYTE.fullmatch(token)
        return bytes.fromhex(fallback[1]) if fallback else token.replace("\u2581", " ").encode()


def check_text(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the prompt is not valid UTF-8 text, at character {error.start}") from error


def encode_with_offsets(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    check_text(text)
    if len(text) < LONG_TEXT_CHARACTERS:
        return backend.encode(text, add_special_tokens=False)
    return backend.encode_batch([text], add_special_tokens=False)[0]


def _may_be_markup(token: tokenizers.AddedToken) -> bool:
    """Words, runs of spaces and rows of dashes are added to a vocabulary only to shorten text."""
    visible = "".join(token.content.replace("\u2581", " ").split())
    return bool(visible and (token.special or (re.search(r"\w", visible) and re.search(r"\W", visible))))


def _special_tokens(files: Snapshot, config: dict[str, Any]) -> dict[str, str]:
    entries = dict(config)
    # As in transformers, the older file counts only beside a config of the older form, and then it wins.
    if "added_tokens_decoder" not in config:
        entries |= files.optional_json("special_tokens_map.json")
    entries = {name: value for name, value in entries.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}

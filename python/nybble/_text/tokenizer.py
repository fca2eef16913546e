"""A checkpoint's tokenizer files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from nybble._core import Error
from nybble._files import read_optional_json, read_text


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise Error(f"{path} is not a valid tokenizer: {error}") from error
        # Some files keep these from training, and they would change a prompt without a word.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.config = read_optional_json(folder / "tokenizer_config.json")
        # Such as {"eos_token": "<|im_end|>"}.
        self.special_tokens = _special_tokens(folder, self.config)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid UTF-8 text, at character {error.start}") from error
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens, and ids in the padding of the model's vocabulary, give no text."""
        return str(self._backend.decode(token_ids, skip_special_tokens=True))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id


def _special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    entries = dict(config)
    # As in transformers, the older file counts only beside a config of the older form, and then it wins.
    if "added_tokens_decoder" not in config:
        entries |= read_optional_json(folder / "special_tokens_map.json")
    entries = {name: value for name, value in entries.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}

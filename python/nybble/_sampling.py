"""A request's sampling settings, and the checkpoint's defaults for them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble import _arguments, _core
from nybble._core import Error
from nybble._files import read_optional_json

# Settings that change transformers' output and that the engine lacks, each with the value that does nothing.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "frequency_penalty": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """As the user gave them: None asks for the default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    def checked_numbers(self) -> dict[str, Any]:
        """Those that were given. This needs no model, so a mistake can be refused before one loads."""
        integer, number = _arguments.integer, _arguments.number
        checks = {"max_tokens": integer, "temperature": number, "top_k": integer, "top_p": number}
        numbers: dict[str, Any] = {
            name: check(name, value)
            for name, check in checks.items()
            if (value := getattr(self, name)) is not None
        }
        _core.check_sampling(**numbers)
        return numbers


class GenerationDefaults:
    """From generation_config.json. The engine reads the end tokens in it for itself."""

    def __init__(self, folder: Path) -> None:
        path = folder / "generation_config.json"
        config = {name: value for name, value in read_optional_json(path).items() if value is not None}
        self._samples = _arguments.flag(f"do_sample in {path}", config.get("do_sample", False))
        self._temperature = _arguments.number(f"temperature in {path}", config.get("temperature", 1.0))
        self._top_k = _arguments.integer(f"top_k in {path}", config.get("top_k", 0))
        self._top_p = _arguments.number(f"top_p in {path}", config.get("top_p", 1.0))
        self._max_tokens = _arguments.integer(f"max_new_tokens in {path}", config.get("max_new_tokens", 0))
        if self._max_tokens < 0:
            raise Error(f"max_new_tokens in {path} must not be negative, and is {self._max_tokens}")
        try:
            _core.check_sampling(temperature=self._temperature, top_k=self._top_k, top_p=self._top_p)
        except Error as error:
            if self._samples:
                raise Error(f"{path}: {error}") from error
            # A file that asks for greedy decoding may hold anything here, since transformers never looks.
            self._temperature, self._top_k, self._top_p = 1.0, 0, 1.0
        ignored = [
            f"{name}={config[name]}" for name, off in _NOT_APPLIED.items() if config.get(name, off) != off
        ]
        if ignored:
            warnings.warn(f"{path.name} sets {', '.join(ignored)}, which nybble does not apply", stacklevel=1)

    def resolve(self, given: Sampling, fallback_max_tokens: int | None) -> dict[str, Any]:
        """Keyword arguments for `Engine.add_request`."""
        # top_k and top_p mean nothing to greedy decoding, so to give one is to ask for sampling.
        samples = self._samples or given.top_k is not None or given.top_p is not None
        stop_tokens = () if given.stop_token_ids is None else given.stop_token_ids
        settings: dict[str, Any] = {
            "max_tokens": self._max_tokens or fallback_max_tokens,
            "temperature": self._temperature if samples else 0.0,
            "top_k": self._top_k,
            "top_p": self._top_p,
            "stop_token_ids": _arguments.token_ids("stop_token_ids", stop_tokens),
            "ignore_eos": bool(given.ignore_eos),
            **given.checked_numbers(),
        }
        if given.seed is not None:
            settings["seed"] = _arguments.integer("seed", given.seed, any_size=True)
        return settings

"""A request's sampling settings, and the checkpoint's defaults for them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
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
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def check(self) -> None:
        """This needs no model, so a mistake can be refused before one loads."""
        _core.SamplingParameters(**self.given())

    def given(self) -> dict[str, Any]:
        """Those that are not None, with their types checked."""
        return {name: _CHECKS[name](name, value) for name, value in vars(self).items() if value is not None}


def _biases(name: str, value: Any) -> list[tuple[int, float]]:
    if not isinstance(value, Mapping):
        raise Error(f"{name} must be a dict from token id to bias, not {type(value).__name__}")
    return [
        (_arguments.integer(f"a token id in {name}", token), _arguments.number(f"a bias in {name}", bias))
        for token, bias in value.items()
    ]


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("max_tokens", "top_k", "logprobs", "prompt_logprobs"), _arguments.integer),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _arguments.number),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), _arguments.number),
    "logit_bias": _biases,
    "seed": partial(_arguments.integer, any_size=True),
    "stop_token_ids": _arguments.token_ids,
    "ignore_eos": lambda _, value: bool(value),
}
_FILTERS = ("top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class GenerationDefaults:
    """From generation_config.json. The engine reads the end tokens in it for itself.

    `always_sample` disregards the file's do_sample, as OpenAI's API expects of a server.
    """

    def __init__(self, folder: Path, *, always_sample: bool = False) -> None:
        path = folder / "generation_config.json"
        config = {name: value for name, value in read_optional_json(path).items() if value is not None}
        samples = _arguments.flag(f"do_sample in {path}", config.get("do_sample", False))
        self._samples = samples or always_sample
        self._max_tokens = _arguments.integer(f"max_new_tokens in {path}", config.get("max_new_tokens", 0))
        if self._max_tokens < 0:
            raise Error(f"max_new_tokens in {path} must not be negative, and is {self._max_tokens}")
        # A file that asks for greedy decoding may hold any filters, since transformers never looks at them.
        self._settings = _read_settings(path, config, ("temperature", *_FILTERS), must_be_valid=samples)
        self._settings |= _read_settings(path, config, _PENALTIES, must_be_valid=True)
        ignored = [
            f"{name}={config[name]}" for name, off in _NOT_APPLIED.items() if config.get(name, off) != off
        ]
        if ignored:
            warnings.warn(f"{path.name} sets {', '.join(ignored)}, which nybble does not apply", stacklevel=1)

    def resolve(
        self, sampling: Sampling, fallback_max_tokens: int | None, end_tokens: Sequence[int] = ()
    ) -> _core.SamplingParameters:
        """`end_tokens` stop the output as the model's own do: unless the request ignores those."""
        given = sampling.given()
        settings = {"max_tokens": self._max_tokens or fallback_max_tokens, **self._settings}
        # A filter means nothing to greedy decoding, so to give one is to ask for sampling.
        if not self._samples and given.keys().isdisjoint(_FILTERS):
            settings["temperature"] = 0.0
        settings |= given
        if not sampling.ignore_eos:
            settings["stop_token_ids"] = [*given.get("stop_token_ids", ()), *end_tokens]
        return _core.SamplingParameters(**settings)


def _read_settings(
    path: Path, config: dict[str, Any], names: Sequence[str], *, must_be_valid: bool
) -> dict[str, Any]:
    settings = {name: _CHECKS[name](f"{name} in {path}", config[name]) for name in names if name in config}
    try:
        _core.SamplingParameters(**settings)
    except Error as error:
        if must_be_valid:
            raise Error(f"{path}: {error}") from error
        return {}
    return settings

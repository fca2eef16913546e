"""Reads `speculative_config`, whose keys are vLLM's where it has them. The engine checks the numbers."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble import _arguments, _core
from nybble._core import Error

_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "mtp": ("quantization", "adaptive", "draft_tensor_parallel_size"),
    "eagle3": ("model", "revision", "quantization", "adaptive", "draft_tensor_parallel_size"),
}
_OLDER_NAMES = dict.fromkeys(("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp"), "mtp")  # In vLLM's recipes.


class _Options(_core.SpeculationOptions):
    """They can be pickled, for the other ranks."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(_Options, **self._values), ()


@dataclass(frozen=True)
class Speculation:
    settings: dict[str, Any]  # the keywords of `_core.SpeculationOptions`
    model: str | os.PathLike[str] | None  # a drafter's own folder or Hugging Face id
    revision: str | None
    ranks: int | None  # that the config expects

    @staticmethod
    def read(name: str, config: Any) -> "Speculation":
        if not isinstance(config, Mapping):
            raise Error(f"{name} must be a dict, not {type(config).__name__}")
        given = {key: setting for key, setting in config.items() if setting is not None}
        method = _arguments.text("method", given.pop("method", "eagle3" if "model" in given else "ngram"))
        method = _OLDER_NAMES.get(method, method)
        if method not in _KEYS:
            raise Error(
                f"the method in {name} must be 'ngram', which is prompt lookup, 'mtp' or 'eagle3', "
                f"not {method!r}"
            )
        known = ("method", "num_speculative_tokens", *_KEYS[method])
        if unknown := [key for key in given if key not in known]:
            raise Error(
                f"{name} has the unknown key {unknown[0]!r}: those of {method} are {', '.join(known)}"
            )
        if "num_speculative_tokens" not in given:
            raise Error(f"{name} needs num_speculative_tokens, the most tokens to draft for a step")

        model, revision = given.pop("model", None), given.pop("revision", None)
        if revision is not None and model is None:
            raise Error(f"the revision in {name} needs a model")
        if (quantization := given.pop("quantization", "auto")) not in ("auto", "none"):
            raise Error(f"the quantization in {name} must be 'auto' or 'none', not {quantization!r}")
        adaptive = _arguments.flag("adaptive", given.pop("adaptive", True))
        numbers = {key: _arguments.integer(key, setting) for key, setting in given.items()}
        settings = {"method": method, "exact": quantization == "none", "adaptive": adaptive}
        ranks = numbers.pop("draft_tensor_parallel_size", None)
        return Speculation(settings | numbers, model, revision, ranks)

    def for_core(self, folder: Path | None = None) -> _core.SpeculationOptions:
        """`folder` is where `model` was found, which only opening the weights needs."""
        return _Options(**self.settings, model=folder)

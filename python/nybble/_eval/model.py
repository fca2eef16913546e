"""The local model under evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nybble import _core, _options
from nybble._checkpoint import Checkpoint, require_weights
from nybble._core import Error
from nybble._generator import TextGenerator
from nybble._reports import Option


@dataclass
class ModelSettings:
    """With no options, a checkpoint runs as it is stored."""

    model: str
    options: dict[str, Any]  # of the table: those that differ from their defaults

    def __init__(self, model: str, **options: Any) -> None:
        self.model = model
        self.options = without_defaults(options)

    def as_stored(self, model: str | None = None) -> "ModelSettings":
        """This model or another, on the same devices, with no option that changes the arithmetic."""
        kept = ["device", "gpu_memory_utilization", "tensor_parallel_size", "enable_expert_parallel"]
        kept += ["offload_experts"] if model else ["offload_experts", "expert_cache_size", "revision"]
        return ModelSettings(model or self.model, **{name: self.options.get(name) for name in kept})


def without_defaults(values: _options.Options) -> dict[str, Any]:
    """Leaves out None, and each option of the table that has its default."""
    defaults = {name: _unset(option) for name, option in _options.TABLE.items()}
    return {name: value for name, value in values.items() if value not in (None, defaults.get(name))}


class LocalModel:
    """Opening it reads only configs and the tokenizer, so that mistakes show before any weights load."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        require_weights(settings.model)
        self._checkpoint = Checkpoint(settings.model, **settings.options)
        self.codec = self._checkpoint.open_text()
        self.vocabulary = self._checkpoint.model.vocabulary
        if not self.codec.has_tokenizer:
            raise Error(f"{settings.model} has no tokenizer.json, which is needed to read text")

    def open_reference(self, model: str | None) -> "LocalModel":
        """This model or another, as it is stored."""
        reference = LocalModel(self.settings.as_stored(model))
        if model and "offload_experts" in reference.settings.options and not reference._has_experts():
            del reference.settings.options["offload_experts"]
        return reference

    def describe(self, context: int | None) -> dict[str, Any]:
        """How sequences of `context` tokens would be run, or of as many as fit. Raises if they cannot be."""
        if context and context > (limit := self._checkpoint.model.max_positions):
            raise Error(f"this needs a context of {context} tokens, and {self.settings.model} has {limit}")
        plan = self._checkpoint.plan(self._options(context))
        products = [operation for operation in plan["operations"] if operation["op"] in ("linear", "moe")]
        return {
            "model": self.settings.model,
            **{option["name"]: _unset(option) for option in _options.taken_by("eval")},
            **self.settings.options,
            "backend": plan["device"]["backend"],
            "device": plan["device"]["name"],
            "kv_cache_dtype": plan["kv_cache_dtype"],
            # A problem's description starts with the format of its weights.
            "weight_formats": sorted({product["problem"].split()[0] for product in products}),
            "precisions": sorted({product["precision"] for product in products}),
        }

    def folder(self) -> str:
        """Where its files are, however the user spelled that."""
        return str(self._checkpoint.folder.resolve())

    def fingerprint(self) -> dict[str, list[int]]:
        """Changes when the weights or the config are replaced. It downloads the weights if need be."""
        self._checkpoint.fetch_weights()
        folder = self._checkpoint.folder
        files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
        return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}

    @contextmanager
    def load(self, context: int | None, **engine_options: Any) -> Iterator[_core.Engine]:
        generator = TextGenerator(self._checkpoint, self.codec, self._options(context, **engine_options))
        try:
            yield generator.engine
        finally:
            generator.engine.stop()

    def _has_experts(self) -> bool:
        plan = self._checkpoint.plan(self._options(None, offload_experts=False))
        return any(operation["op"] == "moe" for operation in plan["operations"])

    def _options(self, context: int | None, **engine_options: Any) -> _options.EngineOptions:
        return _options.for_engine({**self.settings.options, "max_model_len": context, **engine_options})


def _unset(option: Option) -> Any:
    """What an option that was not given holds. A number is left to the engine."""
    return None if option["type"] in ("integer", "number") else option["default"]

"""Adds `--quantization nybble` to vLLM."""

import logging
from typing import Any, NoReturn

from nybble_plugins import NAME


def register() -> None:
    try:
        _register()
    except Exception as error:
        # vLLM would not start, even for a user who never asks for nybble. One who does is told that the
        # quantization method is unknown.
        logging.getLogger(__name__).warning("This vLLM cannot take --quantization nybble: %r", error)


def _register() -> None:
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    class NybbleConfig(QuantizationConfig):
        """Never made: `from_config` gives a subclass of vLLM's own config for the checkpoint's dialect."""

        def __new__(cls) -> NoReturn:
            """vLLM comes here when the checkpoint has no quantization config."""
            from nybble._plugins.engines import VLLM

            VLLM.refuse("the checkpoint is not quantised; `nybble quantize` writes one that is")

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *others: Any, **named: Any
        ) -> str | None:
            """vLLM asks this of every quantised checkpoint, before it asks its own methods."""
            return NAME if user_quant == NAME else None

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            from nybble._plugins.engines import VLLM

            VLLM.require_supported_version()  # before the imports that another version may break
            from nybble._plugins.vllm.configs import from_checkpoint

            return from_checkpoint(config)

    register_quantization_config(NAME)(NybbleConfig)

"""What nybble's methods for linear layers and for experts share: weights, from empty to packed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from nybble._core import Error
from nybble._plugins.dialects import Dialect
from nybble._plugins.engines import Engine
from nybble.torch import QuantizedWeight

SCALES = "weight_scale"
CANNOT_RELOAD = "nybble's packed weights cannot be reloaded or updated; restart the engine"
_NAN_SCALE = 0xFF  # in both E4M3 and UE8M0


@dataclass(frozen=True)
class Projection:
    """One projection's part of a layer's parameters. Experts have a leading dimension on each tensor."""

    name: str
    codes: torch.Tensor  # [rows, columns / 2]
    scales: torch.Tensor  # [rows, columns / block]
    global_scale: torch.Tensor | None  # []

    @property
    def first_scales(self) -> torch.Tensor:
        """As bytes. Only these are sure to be loaded: the last rank's share may end in padding."""
        return self.scales.view(torch.uint8)[..., 0, 0]


class PackingMethod(ABC):
    """The packed layer becomes the engine's layer's `nybble`."""

    engine: Engine

    def __init__(self, dialect: Dialect, quant_config: Any, name: str) -> None:
        self.dialect = dialect
        self.quant_config = quant_config  # The engines' models look at it.
        self.name = name
        self._parameters: dict[str, torch.nn.Parameter] = {}

    @abstractmethod
    def _projections(self, layer: Any) -> Iterable[Projection]: ...

    @abstractmethod
    def _build(self, layer: Any, weights: list[QuantizedWeight]) -> torch.nn.Module:
        """From a weight for each of the projections."""

    def _refuse(self, reason: str) -> NoReturn:
        self.engine.refuse(f"{self.name}: {reason}")

    def _empty_weight(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes and block scales for weights [..., rows, columns]. Padding keeps these zeros."""
        *leading, columns = shape
        if columns % self.dialect.block:
            self._refuse(
                f"a rank's {columns} columns are not whole blocks of {self.dialect.block}; "
                "use another tensor-parallel size, or expert parallelism"
            )
        codes = torch.zeros(*leading, columns // 2, dtype=torch.uint8)
        scales = torch.zeros(*leading, columns // self.dialect.block, dtype=torch.uint8)
        return codes, scales.view(self.dialect.scale_dtype)

    def _register(self, layer: Any, parameters: dict[str, torch.nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            layer.register_parameter(name, parameter)
        self._parameters = parameters
        # Neither engine checks that a quantised model was loaded in full, so leave marks to be overwritten.
        for projection in self._projections(layer):
            projection.first_scales.fill_(_NAN_SCALE)
            if projection.global_scale is not None:
                projection.global_scale.fill_(torch.nan)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self._parameters:
            self._refuse(CANNOT_RELOAD)
        if reason := self._why_not_loaded(layer):
            self._refuse(reason)
        try:
            layer.nybble = self._build(layer, list(map(self._loaded_weight, self._projections(layer))))
        except Error as error:
            self._refuse(str(error))
        self._free_parameters(layer)
        self.engine.announce(layer.nybble)

    def _free_parameters(self, layer: Any) -> None:
        while self._parameters:
            name, parameter = self._parameters.popitem()
            delattr(layer, name)
            parameter.data = parameter.data.new_empty(0)  # Some models keep a table of their parameters.
        # A packed layer is larger than any block that it frees, so torch's cache would grow to a second copy
        # of the model. The core could then not allocate the buffer that it packs through.
        torch.cuda.empty_cache()

    def _why_not_loaded(self, layer: Any) -> str | None:
        for projection in self._projections(layer):
            global_scale = projection.global_scale
            absent = {
                "codes": not projection.codes.any(),
                "block scales": (projection.first_scales == _NAN_SCALE).any(),
                "global scale": global_scale is not None and global_scale.isnan().any(),
            }
            if missing := [part for part, is_absent in absent.items() if is_absent]:
                return (
                    f"{self.engine.name} loaded no {' or '.join(missing)} for {projection.name}, "
                    f"which the config says is {self.dialect.name}"
                )
        return None

    def _loaded_weight(self, projection: Projection) -> QuantizedWeight:
        global_scale = projection.global_scale
        if global_scale is not None and self.dialect.global_scale_divides:
            global_scale = 1 / global_scale
        return QuantizedWeight(self.dialect.format, projection.codes, projection.scales, global_scale)

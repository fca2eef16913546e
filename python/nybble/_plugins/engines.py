"""The engines and their supported versions, and how nybble speaks to their users."""

import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import NoReturn

from nybble._core import Error


@dataclass(frozen=True)
class Engine:
    name: str
    flag: str
    # The plug-ins rely on internals, which change with each minor release. Later patch releases are taken.
    versions: tuple[str, ...]

    def refuse(self, reason: str) -> NoReturn:
        raise Error(f"{self.flag}: {reason}")

    def refuse_any(self, features: Mapping[str, object], subject: str = "") -> None:
        """`features` says whether each is in use. The error lists all that are."""
        if used := [feature for feature, is_used in features.items() if is_used]:
            self.refuse(f"{subject}{subject and ': '}nybble does not support {', or '.join(used)}")

    def require_supported_version(self) -> None:
        installed = metadata.version(self.name.lower())
        release = _release(installed)
        if not any(release[:2] == known[:2] and release >= known for known in map(_release, self.versions)):
            self.refuse(f"nybble supports {self.name} {' and '.join(self.versions)}, not {installed}")

    def announce(self, layer: object) -> None:
        """Once for each kind and shape of layer."""
        _log_once(f"{self.name.lower()}.nybble", f"nybble runs {layer}")  # where the engine's handlers see it


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@functools.cache
def _log_once(logger: str, message: str) -> None:
    logging.getLogger(logger).info(message)


VLLM = Engine("vLLM", "--quantization nybble", ("0.26.0", "0.36.0"))
SGLANG = Engine("SGLang", "--moe-runner-backend nybble", ("1.0.1",))

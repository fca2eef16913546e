"""Checks that each folder of the C++ library includes only itself and the folders before it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'\s*#\s*include\s*["<](?:nybble/(\w+)/|\.\./)')


def layer_order() -> list[str]:
    match = re.search(r"foreach\(layer ([\w\s]+)\)", (ROOT / "CMakeLists.txt").read_text())
    if not match:
        sys.exit("CMakeLists.txt no longer lists the layers in a foreach(layer ...)")
    return match[1].split()


def violations(layers: list[str]) -> Iterator[str]:
    for path in sorted((ROOT / "nybble").rglob("*")):
        if path.suffix not in (".h", ".cpp", ".cu", ".cuh"):
            continue
        name = path.relative_to(ROOT)
        layer = name.parts[1]
        if layer not in layers:
            yield f"{name}: {layer} is not a layer in CMakeLists.txt"
            continue
        allowed = layers[: layers.index(layer) + 1]
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            if (match := INCLUDE.match(line)) and match[1] not in allowed:
                yield f"{name}:{number}: {layer} may include only nybble/{{{','.join(allowed)}}}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(layer_order())) or 0)

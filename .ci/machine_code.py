"""Reads compiled CUDA objects, with the disassembler from PyPI."""

import importlib.metadata
import os
import subprocess
from pathlib import Path


def _tool(name: str) -> str:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return str(next(file for file in files if file.name == name).locate())


def cuobjdump(*arguments: str | Path) -> str:
    environment = os.environ | {"NVDISASM_PATH": str(Path(_tool("nvdisasm")).parent)}
    command = [_tool("cuobjdump"), *map(str, arguments)]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

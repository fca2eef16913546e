"""Reading the small text files of a checkpoint, as editors and exporters really save them."""

import json
import os
from pathlib import Path
from typing import Any

from nybble._core import Error

# The largest published tokenizer.json files are about an eighth of this.
MAX_FILE_BYTES = 256 << 20


def read_text(path: Path) -> str:
    """The file's text without a byte-order mark, and with Windows line ends made plain."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Error(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise Error(f"{path} is a Git LFS pointer, not the file itself; run 'git lfs pull'")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text: byte {error.start} is invalid") from error


def is_present(path: Path) -> bool:
    """A link that leads nowhere counts, so that reading it fails by name."""
    return os.path.lexists(path)


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in the file, or an empty one if there is no such file."""
    if not is_present(path):
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Error(f"{path} must hold a JSON object")
    return value

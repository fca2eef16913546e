"""From what the user calls the data to a file on this machine."""

import os
import re
from pathlib import Path

from nybble._core import Error
from nybble._eval.records import holds_records

_HUB_FORM = "hf://datasets/OWNER/NAME[@REVISION]/FILE"
_HUB_FILE = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?/(.+)")


def find_file(source: str, split: str, *, takes_text: bool = False) -> Path:
    """`source` is a file, a folder with a file for the split, or a file on the Hub."""
    if source.startswith("hf:"):
        return _download(source)
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise Error(f"'{source}' is not a file, a folder or of the form {_HUB_FORM}")
    if not path.is_dir():
        return path
    named = sorted(path.glob(f"{split}[.-]*"))
    files = list(filter(holds_records, named))
    if takes_text and not files:
        files = [file for file in named if file.suffix.lower() == ".txt"]
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "none"
        raise Error(f"{source} must hold one file such as {split}.jsonl, and has {found}: name the file")
    return files[0]


def training_source(source: str) -> str | None:
    """The training split that lies beside a test split, if there is one."""
    if os.path.isdir(path := os.path.expanduser(source)):
        return source if any(Path(path).glob("train[.-]*")) else None
    folder, name = os.path.split(source)
    sibling = os.path.join(folder, name.replace("test", "train"))
    is_there = source.startswith("hf:") or os.path.exists(os.path.expanduser(sibling))
    return sibling if "test" in name and is_there else None


def _download(source: str) -> Path:
    parts = _HUB_FILE.fullmatch(source)
    if not parts:
        raise Error(f"'{source}' is not of the form {_HUB_FORM}")
    from nybble._hub import Repository  # Slow to import, and a local file does not need it.

    name, revision, file = parts.groups()
    return Repository(name, revision, first_file=file, kind="dataset").folder / Path(file).name

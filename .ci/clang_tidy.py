"""Usage: clang_tidy.py BUILD_FOLDER. Runs clang-tidy on the project's host C++, tests included.

A file that passed is not checked again until its preprocessed text, the checks or clang-tidy change.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OWN_FOLDERS = [ROOT / name for name in ("benchmarks", "nybble", "python", "tests")]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "clang-tidy"


def is_host_source(path: Path) -> bool:
    return path.suffix == ".cpp" and any(path.is_relative_to(folder) for folder in OWN_FOLDERS)


def preprocessed(entry: dict[str, str]) -> bytes:
    """With comments, for NOLINT, and without the checkout's path, so that other clones share the cache."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    text = subprocess.check_output([*command, "-E", "-C", "-P"], cwd=entry["directory"])
    return text.replace(bytes(ROOT), b"")


def check(build: str, settings: bytes, entry: dict[str, str]) -> bool:
    stamp = PASSED / hashlib.sha256(settings + preprocessed(entry)).hexdigest()
    if stamp.exists():
        return True
    # The build's flags are g++'s, and warnings are the compiler's business.
    command = ["clang-tidy", "-p", build, "--quiet", "--extra-arg=-w", entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(build: str) -> int:
    entries = json.loads(Path(build, "compile_commands.json").read_text())
    entries = [entry for entry in entries if is_host_source(Path(entry["file"]).resolve())]
    settings = (ROOT / ".clang-tidy").read_bytes()
    settings += subprocess.check_output(["clang-tidy", "--version"]).partition(b"Host CPU")[0]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(check, build, settings), entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

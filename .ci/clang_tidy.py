"""Usage: clang_tidy.py BUILD_FOLDER. Runs clang-tidy on the project's host C++, tests included.

A file that passed is not checked again until it, its headers, its command, the checks or clang-tidy change.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy")
OWN_FOLDERS = [ROOT / name for name in ("benchmarks", "nybble", "python", "tests")]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "clang-tidy"


def is_host_source(path: Path) -> bool:
    return path.suffix == ".cpp" and any(path.is_relative_to(folder) for folder in OWN_FOLDERS)


@cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def fingerprints(build: str, entries: list[dict[str, str]]) -> list[bytes]:
    """Of each command and all that it reads, without the checkout's path, so that clones share the cache."""
    objects = [os.path.relpath(entry["output"], Path(build).resolve()) for entry in entries]
    # Ninja knows an object's headers only as of its last build.
    subprocess.run(["ninja", "-C", build, "--quiet", *objects], check=True, stdout=sys.stderr)
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps", *objects], text=True)
    return [
        entry["command"].replace(str(ROOT), "").encode()
        + b"".join(digest_of(Path(build, name.strip())) for name in block.splitlines()[1:])
        for entry, block in zip(entries, listing.strip().split("\n\n"), strict=True)
    ]


def check(build: str, settings: bytes, entry: dict[str, str], fingerprint: bytes) -> bool:
    stamp = PASSED / hashlib.sha256(settings + fingerprint).hexdigest()
    if stamp.exists():
        return True
    # The build's flags are g++'s, and warnings are the compiler's business.
    command = [CLANG_TIDY, "-p", build, "--quiet", "--extra-arg=-w", entry["file"]]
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
    settings += subprocess.check_output([CLANG_TIDY, "--version"]).partition(b"Host CPU")[0]
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(check, build, settings), entries, fingerprints(build, entries)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

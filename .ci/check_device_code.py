"""Usage: check_device_code.py BUILD_FOLDER. Compiles for the GPUs that the build lacks, and checks them all.

That takes many minutes, so it is skipped while the device sources and compilers are as they were at a pass.
The other GPUs' code goes in a folder of its own, so the compiler cache serves the tested build either way.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OTHER_BUILD = ROOT / "build" / "other-gpus"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "device-code"
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)
# The default targets, and the checks themselves.
SETTINGS = [
    "cmake/cuda.cmake",
    "nybble/backends/cuda/CMakeLists.txt",
    "cmake/cutlass.cmake",
    ".ci/check_architectures.py",
    ".ci/check_device_code.py",
    ".ci/check_wgmma.py",
    ".ci/machine_code.py",
]


def cuda_commands(build: Path) -> list[dict[str, str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    return [entry for entry in entries if entry["file"].endswith(".cu")]


def with_includes(sources: set[Path]) -> set[Path]:
    """Follows every include whatever its conditions, so this holds for any target."""
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        path = pending.pop().resolve()
        if path not in found and path.is_file():
            found.add(path)
            names = INCLUDE.findall(path.read_text(encoding="utf-8"))
            pending += [folder / name for name in names for folder in (ROOT, path.parent)]
    return found


def fingerprint(entries: list[dict[str, str]]) -> str:
    """Without the checkout's path, so that other clones share a pass."""
    files = with_includes({Path(entry["file"]) for entry in entries}) | {ROOT / name for name in SETTINGS}
    digest = hashlib.sha256("\n".join(entry["command"] for entry in entries).replace(str(ROOT), "").encode())
    for compiler in ("nvcc", "g++"):
        digest.update(subprocess.check_output([compiler, "--version"]))
    for path in sorted(files):
        digest.update(bytes(path.relative_to(ROOT)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def targets_of(build: Path) -> list[str]:
    [targets] = re.findall(
        r"^CMAKE_CUDA_ARCHITECTURES:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.M
    )
    return targets.split(";")


def configure_other_build(*options: str) -> None:
    command = ["cmake", "-S", ROOT, "-B", OTHER_BUILD, "-GNinja", "-DNYBBLE_CUDA=ON", "-DNYBBLE_TESTS=ON"]
    command.append(f"-DPython_EXECUTABLE={sys.executable}")  # It has CUTLASS's headers.
    subprocess.run(
        [*command, *options], env=os.environ | {"CUDAARCHS": ""}, check=True, stdout=subprocess.DEVNULL
    )


def compile_for_other_gpus(build: Path) -> None:
    configure_other_build("--fresh")  # The default list, which depends on the toolkit.
    others = [target for target in targets_of(OTHER_BUILD) if target not in targets_of(build)]
    for stale in OTHER_BUILD.glob("**/*.cu.o"):
        stale.unlink()
    if others:
        print(f"Compiling for {', '.join(others)}", flush=True)
        configure_other_build(f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(others)}")
        commands = [shlex.split(entry["command"]) for entry in cuda_commands(OTHER_BUILD)]
        objects = [command[command.index("-o") + 1] for command in commands]
        subprocess.run(["ninja", "-C", OTHER_BUILD, "--quiet", *objects], check=True)


def main(build: Path) -> None:
    entries = cuda_commands(build)
    if not entries:
        print("Device code is not checked: this build has no CUDA")
        return
    stamp = PASSED / fingerprint(entries)
    if stamp.exists():
        print("This device code has already passed for every GPU")
        return
    subprocess.run([sys.executable, ROOT / ".ci/check_wgmma.py", build], check=True)
    compile_for_other_gpus(build)
    subprocess.run([sys.executable, ROOT / ".ci/check_architectures.py", build, OTHER_BUILD], check=True)
    PASSED.mkdir(parents=True, exist_ok=True)
    stamp.touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Usage: check_architectures.py BUILD_FOLDER. Compiles every kernel for every GPU generation.

The default build holds two of them, and only one is tested. This finds what would not assemble on the
others, kernels that spill registers, and instructions that are missing or out of place.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "nybble" / "backends" / "cuda"

# The source is the same within each of these, so its PTX is made once and assembled for each GPU.
FAMILIES = {
    "sm_80": ["sm_80", "sm_86", "sm_89"],
    "sm_90a": ["sm_90a"],
    "sm_100f": ["sm_100f", "sm_103f"],
    "sm_110f": ["sm_110f"],
    "sm_120f": ["sm_120f", "sm_121f"],
}
QUANTIZER = KERNELS / "quantize" / "quantize.cu"
NOT_HOT = {"device.cu", "discovery.cu", "limits.cu", "pack.cu"}
# The aim is none. Kernels held to 64 registers, so that more blocks fit, spill a few words on some GPUs.
MOST_SPILLED_BYTES = 32
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "architectures"

_SPILL = re.compile(r"Function properties for (\S+)\s+\d+ bytes stack frame, ([1-9]\d*) bytes spill stores")


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{result.stderr}")
    return result.stdout + result.stderr


def _instruction_faults(source: Path, family: str, ptx: str) -> list[str]:
    faults = [
        f"{name} is out of place" for name in ("wgmma", "tcgen05") if family != "sm_90a" and name in ptx
    ]
    if source == QUANTIZER and ("e2m1x2" in ptx) != family.endswith("f"):
        faults.append("the E2M1 conversion must be used exactly where the target has it")
    return [f"{family} {source.relative_to(KERNELS)}: {fault}" for fault in faults]


def _faults(source: Path, family: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        ptx = Path(scratch, "code.ptx")
        flags = ["-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{ROOT}"]
        _run("nvcc", *flags, f"-arch={family}", "-ptx", source, "-o", ptx)
        faults = _instruction_faults(source, family, ptx.read_text())
        for gpu in FAMILIES.get(family, [family]):
            log = _run("ptxas", "-v", f"-arch={gpu}", ptx, "-o", Path(scratch, "code.cubin"))
            if source.name not in NOT_HOT:
                faults += [
                    f"{gpu} spills {size} bytes in {_run('c++filt', name).strip()}"
                    for name, size in _SPILL.findall(log)
                    if int(size) > MOST_SPILLED_BYTES
                ]
    return faults


def _stamp() -> Path:
    """Stands for the compiler, this script, and every file that a kernel can include."""
    layers = [ROOT / "nybble" / layer for layer in ("core", "formats", "ops", "plan", "backends")]
    sources = [
        path for layer in layers for path in sorted(layer.rglob("*")) if path.suffix in (".h", ".cuh", ".cu")
    ]
    text = b"".join(path.read_bytes() for path in [Path(__file__), *sources])
    return PASSED / hashlib.sha256(text + _run("nvcc", "--version").encode()).hexdigest()


def main(build: str) -> int:
    if not any(Path(build).glob("**/*.cu.o")):
        print("Other GPUs are not checked: this build has no CUDA")
        return 0
    if not {"sm_110", "sm_121"} <= set(_run("nvcc", "--list-gpu-code").split()):
        print("Other GPUs are not checked: this nvcc does not know them all")
        return 0
    stamp = _stamp()
    if stamp.exists():
        print("These kernels have already been checked for every GPU")
        return 0
    # A plain target has no family's instructions, so the quantiser must do without.
    jobs = [*product(sorted(KERNELS.rglob("*.cu")), FAMILIES), (QUANTIZER, "sm_121")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        faults = [fault for found in pool.map(lambda job: _faults(*job), jobs) for fault in found]
    gpus = ", ".join(gpu for family in FAMILIES.values() for gpu in family)
    print("\n".join(faults) or f"Every kernel builds for {gpus}")
    if faults:
        return 1
    PASSED.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

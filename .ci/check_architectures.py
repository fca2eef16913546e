"""Usage: check_architectures.py BUILD_FOLDER... Reads the machine code built for each GPU generation.

Only Hopper's is ever run in tests. This finds instructions that are missing from the others, or out of place
in them. It also fails on any register spill.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine_code import cuobjdump

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "nybble" / "backends" / "cuda"

# Of the default build, without suffixes. Ada runs sm_80 code, except for its FP8 products.
TARGETS = {"sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"}
TCGEN05 = {"sm_100", "sm_110"}
# For a source: what an instruction is, how the disassembler spells it, and the targets that must use it
# there. No other may. Disassembling every source would take minutes more.
INSTRUCTIONS = {
    "linear/tiled.cu": [("bf16 mma.sync", r"\bHMMA\.16816\.F32\.BF16", TARGETS - {"sm_75", "sm_89"})],
    "pipeline/instances/fp8_weights.cu": [
        ("wgmma", r"\b[HQ]GMMA\.", {"sm_90"}),
        ("setmaxnreg", r"\bUSETMAXREG", {"sm_90"}),
    ],
    "quantize/quantize.cu": [("the conversion to E2M1", r"\bF2FP\S*\.E2M1", TCGEN05 | {"sm_120"})],
    "native/product.cu": [
        ("the NVFP4 by NVFP4 product", r"\bOMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X", {"sm_120"}),
        ("the MXFP4 by MXFP8 product", r"\bQMMA\.SF\.16832\.F32\.E2M1\.E4M3\.E8", {"sm_120"}),
    ],
    "fp8/product.cu": [
        ("the product of FP8 weights", r"\bQMMA\.16832\.F32\.E4M3\.E4M3", {"sm_89", "sm_120"}),
        ("the FP8 product of MXFP4 weights", r"\bQMMA\.16832\.F32\.E5M2\.E4M3", {"sm_89", "sm_120"}),
    ],
    "tcgen05/gemm.cu": [
        ("tcgen05's NVFP4 by NVFP4 product", r"\bUTCOMMA", TCGEN05),
        ("tcgen05's MXFP8 by MXFP4 product", r"\bUTCQMMA", TCGEN05),
    ],
}
# These choose their instructions by the target's suffix, so they must also assemble for one without.
SUFFIX_DEPENDENT = ["quantize/quantize.cu", "native/product.cu"]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble" / "architectures"


def _listings(source: str, objects: list[Path]) -> dict[str, str]:
    """The machine code of one source, by target."""
    own = [path for path in objects if path.match(f"{source}.o")]
    _, *parts = re.split(r"code for (sm_\d+)", "".join(cuobjdump("-sass", path) for path in own))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _instruction_faults(found: dict[str, dict[str, str]]) -> list[str]:
    return [
        f"{target}: {name} is {'missing' if target in users else 'out of place'} in {source}"
        for source, listings in found.items()
        for name, pattern, users in INSTRUCTIONS[source]
        for target in sorted(TARGETS)
        if bool(re.search(pattern, listings.get(target, ""))) != (target in users)
    ]


def _spills(object_file: Path) -> list[str]:
    """A spill needs a stack frame. So does an array that is indexed at run time, which is as slow."""
    _, *parts = re.split(r"arch = (sm_\w+)", cuobjdump("-res-usage", object_file))
    return [
        f"{target}: {function} spills {size} bytes"
        for target, usage in zip(parts[::2], parts[1::2], strict=True)
        for function, size in re.findall(r"Function (\S+):\s+REG:\d+ STACK:([1-9]\d*)", usage)
    ]


def _assemble_for_plain_target(source: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}", "-arch=sm_121", "-cubin"]
        subprocess.run(["nvcc", *flags, KERNELS / source, "-o", Path(scratch, "code.cubin")], check=True)


def main(builds: list[str]) -> int:
    objects = sorted(path for build in builds for path in Path(build).glob("nybble/**/*.cu.o"))
    if not objects:
        print("Other GPUs are not checked: this build has no CUDA")
        return 0
    # Disassembling is slow, so the same code is read only once.
    stamp = (
        PASSED
        / hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *objects])).hexdigest()
    )
    if stamp.exists():
        print("This machine code has already been checked")
        return 0
    with ThreadPoolExecutor(2) as pool:
        faults = [fault for spills in pool.map(_spills, objects) for fault in spills]
        listings = pool.map(lambda source: _listings(source, objects), INSTRUCTIONS)
        found = dict(zip(INSTRUCTIONS, listings, strict=True))
        if {target for by_target in found.values() for target in by_target} == TARGETS:
            list(pool.map(_assemble_for_plain_target, SUFFIX_DEPENDENT))
            faults += _instruction_faults(found)
        else:
            print("Instructions are not checked: these are not CUDA 13's default targets")
    print("\n".join(faults) or "No kernel spills, and no instruction was found missing or out of place")
    if faults:
        return 1
    PASSED.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Usage: check_wgmma.py BUILD_FOLDER. Reads the wgmma kernels' machine code for two silent faults.

The assembler may serialise wgmma instructions, which only costs speed. It may also let an instruction
overwrite an operand that an unfinished wgmma still reads, which gives wrong sums now and then.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from machine_code import cuobjdump

_OBJECTS = [
    "**/pipeline/instances/*.cu.o",
    "**/*warpgroups.cu.o",
    "**/latent/select.cu.o",
    "**/linear/boxed.cu.o",
]
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?(\S+)\s*(.*?)\s*;")
_REGISTER = re.compile(r"R(\d+)")
_PRODUCT = re.compile(r"[HQ]GMMA")  # 16-bit and FP8 wgmma


class Instruction(NamedTuple):
    address: int
    predicated: bool
    operation: str
    operands: list[str]


class State(NamedTuple):
    """A place in the code, with the operand registers of the products in flight there."""

    place: int
    committed: tuple[frozenset[int], ...] = ()
    uncommitted: frozenset[int] = frozenset()


def _kernels(object_file: Path) -> dict[str, list[Instruction]]:
    listing = cuobjdump("-sass", "-arch=sm_90a", object_file)
    return {
        function.split()[0]: [
            Instruction(int(address, 16), bool(predicate), operation, operands.split(", "))
            for address, predicate, operation, operands in _INSTRUCTION.findall(function)
        ]
        for function in listing.split("Function :")[1:]
        if _PRODUCT.search(function)
    }


def _registers(operand: str, count: int) -> frozenset[int]:
    match = _REGISTER.match(operand)
    return frozenset(range(int(match[1]), int(match[1]) + count)) if match else frozenset()


def _written(instruction: Instruction) -> frozenset[int]:
    name = instruction.operation
    count = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name or name == "CS2R" else 1
    return _registers(instruction.operands[0], count)


def _after(instruction: Instruction, state: State) -> State:
    if _PRODUCT.match(instruction.operation):
        operands = state.uncommitted | _registers(instruction.operands[1], 4)
        if instruction.operands[-1] == "gsb0":
            return State(state.place, (*state.committed, operands))
        return state._replace(uncommitted=operands)
    if instruction.operation.startswith("WARPGROUP.DEPBAR"):
        pending = int(instruction.operands[-1], 16)
        return state._replace(committed=state.committed[-pending:] if pending else ())
    return state


def _faults(code: list[Instruction]) -> list[str]:
    """Follows every path through one kernel."""
    places = {instruction.address: place for place, instruction in enumerate(code)}
    faults: set[str] = set()
    seen: set[State] = set()
    pending = [State(0)]
    while pending:
        state = pending.pop()
        if state in seen or state.place == len(code):
            continue
        seen.add(state)
        instruction = code[state.place]
        if _written(instruction) & state.uncommitted.union(*state.committed):
            faults.add(f"{instruction.operation} at {instruction.address:#x} overwrites an operand in flight")
        state = _after(instruction, state)
        branches = instruction.operation.startswith("BRA")
        if branches:
            pending.append(state._replace(place=places[int(instruction.operands[-1], 16)]))
        conditional = instruction.predicated or len(instruction.operands) > 1
        if conditional or not (branches or instruction.operation == "EXIT"):
            pending.append(state._replace(place=state.place + 1))
    # One product's A operand is four registers.
    if all(len(state.uncommitted.union(*state.committed)) <= 4 for state in seen):
        faults.add("its wgmma instructions are serialised")
    return sorted(faults)


def main() -> int:
    objects = [path for pattern in _OBJECTS for path in Path(sys.argv[1]).glob(pattern)]
    if not objects:
        print("wgmma check skipped: this build has no CUDA code")
        return 0
    kernels = {name: code for object_file in objects for name, code in _kernels(object_file).items()}
    faults = [f"{name}: {fault}" for name, code in kernels.items() for fault in _faults(code)]
    print("\n".join(faults) or f"{len(kernels)} wgmma kernels overlap their products safely")
    return 1 if faults or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())

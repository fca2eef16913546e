"""The command-line options that the benchmarks share."""

import argparse
from pathlib import Path

import torch

from benchmarks.timing import QUICK, TOKENS, Method


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, help="a JSON-lines file, which is appended to")
    parser.add_argument("--tokens", type=positive, nargs="+", default=TOKENS)
    parser.add_argument("--device", type=torch.device, choices=[torch.device("cuda"), torch.device("cpu")])
    parser.add_argument(
        "--quick",
        action="store_const",
        const=QUICK,
        dest="method",
        help="only compile the kernels and check their output: the times will mean nothing",
    )
    parser.add_argument(
        "--patience", type=float, default=300, metavar="SECONDS", help="the longest wait for one cell"
    )
    parser.set_defaults(device=torch.device("cuda"), method=Method())
    return parser

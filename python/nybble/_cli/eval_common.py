"""The options and the lines of a report that both `nybble eval` commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nybble._core import Error
from nybble._eval.sources import find_file

Data = Annotated[
    str, typer.Option(metavar="SOURCE", help="A file, a folder, or hf://datasets/OWNER/NAME/FILE.")
]


def number(explanation: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", min=least, max=2**24, help=explanation)


def find_data(source: str, *, takes_text: bool = False) -> Path:
    """Says how to go on when a download fails, because the user may not have asked for one."""
    try:
        return find_file(source, "test", takes_text=takes_text)
    except Error as error:
        if not source.startswith("hf:"):
            raise
        raise Error(f"cannot get {source}; --data can name a local file instead: {error}") from error


def describe(model: dict[str, Any]) -> str:
    if "base_url" in model:
        return "{model} at {base_url}".format(**model)
    weights, precisions = (" and ".join(model[name]) for name in ("weight_formats", "precisions"))
    return (
        f"{model['model']} on {model['device']}: {weights} weights, {model['kv_cache_dtype']} KV cache, "
        f"products in {precisions}"
    )


def figure(report: dict[str, Any], name: str, form: str) -> str:
    value, interval = format(report[name], form), report[f"{name}_interval"]
    return f"{value} (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else value

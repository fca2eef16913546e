"""`nybble plan`."""

from __future__ import annotations

import warnings
from typing import Annotated

import typer

from nybble import _arguments, _core
from nybble._checkpoint import Checkpoint
from nybble._cli import options, output
from nybble._terminal import byte_size


def plan(
    model: options.Model,
    device: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"auto, cpu, cuda, or a GPU that need not be here: {', '.join(_core.device_presets())}.",
        ),
    ] = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    activations: options.Activations = "auto",
    max_model_len: options.MaxModelLen = None,
    kernels: options.Kernels = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Show the kernel chosen for each operation. Needs only the config files."""
    engine_options = _arguments.engine_options(
        only_to_plan=True,
        device=device,
        activations=activations,
        max_model_len=max_model_len,
        kernels=options.parse_kernels(kernels),
    )
    checkpoint = Checkpoint(
        model, revision=revision, load_format="dummy", quantize=quantize, quantize_head=quantize_head
    )
    report = _core.plan(checkpoint.open_weights(engine_options), engine_options)
    if reason := checkpoint.why_too_large(report):
        warnings.warn(reason, stacklevel=1)
    if not all(operation["run_on_hardware"] for operation in report["operations"]):
        warnings.warn(
            f"some of these kernels have not been tested on {report['device']['name']}", stacklevel=1
        )
    if as_json:
        output.write_json(report)
    else:
        _write_plan(model, report)


def _write_plan(model: str, report: _core.Plan) -> None:
    device = report["device"]
    output.write_facts(
        {
            "Model": f"{model} ({report['architecture']})",
            "Device": f"{device['name']}, {byte_size(device['memory_bytes'])}",
            "Weights": f"{byte_size(report['weight_bytes'])}, "
            f"of which a decoded token reads {byte_size(report['bytes_per_decoded_token'])}",
            "Activations": byte_size(report["activation_bytes"]),
            "KV cache": f"{byte_size(report['kv_bytes_per_token'])} a token",
        }
    )
    output.write("\n")
    output.write_table(
        ["Operation", "Role", "Tokens", "Kernel", "Precision", "Problem"],
        (
            [
                row["op"],
                row["role"],
                "{}-{}".format(*row["tokens"]),
                row["kernel"],
                row["precision"],
                row["problem"],
            ]
            for row in report["operations"]
        ),
    )

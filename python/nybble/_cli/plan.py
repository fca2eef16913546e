"""`nybble plan`."""

from __future__ import annotations

import re
import warnings
from textwrap import indent
from typing import Annotated

import typer

from nybble import _core, _options, _reports
from nybble._cli import options, output
from nybble._cli.table_flags import parse_length, with_table_flags
from nybble._plan import Planner
from nybble._plan_remedies import remedies
from nybble._terminal import byte_size

# Cards are sold by the GB, and that means GiB.
_MEMORY = re.compile(r"(\d+(?:\.\d+)?) *(?:([gm])(?:i?b)?)?", re.IGNORECASE)


@with_table_flags("plan")
def plan(
    model: options.Model,
    device: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"auto, cpu, cuda, or a GPU that need not be here: {', '.join(_core.device_presets())}.",
        ),
    ] = "auto",
    cuda: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="For such a GPU: the toolkit that nybble is built with."),
    ] = None,
    built_for: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="For such a GPU: the build's CUDAARCHS, as in '80;90a'."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The device's memory in place of its own, such as 8GB.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(metavar="N", help="Give the users and the speed for requests of N tokens.")
    ] = None,
    *,
    given: _options.Options,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why each other kernel was rejected.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Say whether a model fits, for how many users, how fast, and on which kernels. Reads no weights."""
    tokens = None if context is None else parse_length("--context", context)
    question = {"memory": _gibibytes(memory), "context": tokens}
    planner = Planner.open(model, device, cuda=cuda, built_for=built_for, **question, **given)
    report = planner.plan()
    for message in report["warnings"]:
        # The answer says what is cut, and for `serve` that may differ.
        if as_json or not (report["fits"] and message == report["memory_note"]):
            warnings.warn(message, stacklevel=1)
    if as_json:
        output.write_json(report)
    else:
        _write_answer(model, planner, report)
        _write_kernels(report)
        if explain:
            _write_rejections(report)


def _gibibytes(size: str | None) -> float | None:
    if size is None:
        return None
    if not (parts := _MEMORY.fullmatch(size.strip())):
        raise typer.BadParameter(f"{size!r} is not a size such as 24GB or 16303MiB", param_hint="--memory")
    return float(parts[1]) / (1024 if parts[2] in ("m", "M") else 1)


def _write_answer(model: str, planner: Planner, report: _reports.Plan) -> None:
    capacity = report["capacity"]
    output.write_facts(
        {
            "Model": f"{model} ({report['architecture']})",
            **({} if report["runs"] else {"Run": "not supported"}),
            "Device": output.describe_device(report["device"]),
            **(
                {"Ranks": f"{len(report['ranks'])}; rates are estimates, for {report['link']}"}
                if report["link"]
                else {}
            ),
            **(
                _verdict(report, capacity, planner.options["context"])
                if capacity
                else _outline_verdict(report)
            ),
        }
    )
    if capacity:
        _write_contexts(capacity)
        _write_remedies(planner, report, capacity)
    output.write("\n")
    output.write_facts(_sizes(report))
    if report["ranks"]:
        _write_ranks(report["ranks"])


def _write_ranks(ranks: list[_reports.RankMemory]) -> None:
    headings = ["Rank", "Weights", "Activations", "KV cache, a token"]
    sizes = [(rank["weight_bytes"], rank["activation_bytes"], rank["kv_bytes_per_token"]) for rank in ranks]
    rows = [[str(index), *(byte_size(size or 0) for size in row)] for index, row in enumerate(sizes)]
    output.write("\nThose sizes, and the kernels below, are the first rank's.\n\n")
    output.write_table(headings, rows, numeric=headings)


def _outline_verdict(report: _reports.Plan) -> dict[str, str]:
    return {"Fits": "no" if report["fits"] is False else "its weights do; the rest is unknown"}


def _verdict(report: _reports.Plan, capacity: _reports.Capacity, context: int | None) -> dict[str, str]:
    longest, limit = capacity["max_model_len"], report["max_position_embeddings"]
    if not longest:
        alone = f"for `run` on an idle device, with requests of up to {report['max_model_len']} tokens"
        verdict = f"only {alone}. For `serve` there is" if report["fits"] else "no:"
        return {"Fits": f"{verdict} {capacity['memory_note']}"}
    share = "all that the model takes" if longest == limit else f"of the model's {limit}"
    for_run = f"; `run` could take {report['max_model_len']}" if report["max_model_len"] != longest else ""
    verdict = f"not at {context} tokens, but" if context and context > longest else "yes,"
    return {
        "Fits": f"{verdict} with requests of up to {longest} tokens, {share}{for_run}",
        "Serving": f"a KV cache of {capacity['kv_cache_tokens']} tokens, for up to "
        f"{capacity['max_num_seqs']} requests at once",
    }


def _write_contexts(capacity: _reports.Capacity) -> None:
    if not capacity["max_model_len"]:
        return
    columns = {
        "Context": [str(row["tokens"]) for row in capacity["contexts"]],
        "Users at once": [str(row["requests"]) for row in capacity["contexts"]],
        "Expected tokens/s, one user": [
            _rate(rate) for row in capacity["contexts"] if (rate := row["expected_tokens_per_second"])
        ],
        "Limit, tokens/s": [_rate(row["limit_tokens_per_second"]) for row in capacity["contexts"]],
    }
    headings = [heading for heading, cells in columns.items() if cells]
    output.write("\n")
    output.write_table(
        headings, zip(*(columns[heading] for heading in headings), strict=True), numeric=headings
    )


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.{0 if tokens_per_second >= 100 else 1}f}"


def _as_flag(name: str, value: object) -> str:
    return _options.TABLE[name]["flag"] + ("" if value is True else f" {value}")


def _write_remedies(planner: Planner, report: _reports.Plan, capacity: _reports.Capacity) -> None:
    given = planner.options
    wanted = given["context"] or given["max_model_len"] or report["max_position_embeddings"] or 0
    if capacity["max_model_len"] >= wanted:
        return
    rows = [
        [
            " ".join(_as_flag(name, value) for name, value in remedy.options.items()),
            str(remedy.max_model_len),
        ]
        for remedy in remedies(planner, report, wanted)
    ]
    output.write("\n")
    if rows:
        output.write_table(["What would make room", "Longest request"], rows, numeric=["Longest request"])
    else:
        output.write(f"No option makes room for requests of {wanted} tokens: that needs more memory.\n")


def _sizes(report: _reports.Plan) -> dict[str, str]:
    device, capacity = report["device"], report["capacity"]
    recurrent_bytes = report["recurrent_bytes_per_sequence"] or 0
    sizes = {
        "Weights": f"{'' if report['runs'] else 'at least '}{byte_size(report['weight_bytes'])}, "
        f"of which a decoded token reads {byte_size(report['bytes_per_decoded_token'])}"
    }
    if capacity:
        window_bytes = (report["kv_bytes_per_sequence"] or 0) - recurrent_bytes
        windows = f", and {byte_size(window_bytes)} a sequence in sliding windows" if window_bytes else ""
        token = byte_size(report["kv_bytes_per_token"] or 0)
        sizes = {
            "Free": f"{byte_size(capacity['free_bytes'] or 0)} before loading",
            **sizes,
            "Activations": byte_size(report["activation_bytes"] or 0),
            "KV cache": f"{report['kv_cache_dtype']}, {token} a token{windows}",
        }
    if offload := report["offload"]:
        sizes["Offloaded"] = (
            f"{byte_size(offload['host_bytes'])} in host memory: the {offload['experts']} experts of "
            f"{offload['layers']} layers, with {offload['cached_experts']} cached among the weights"
        )
    if recurrent_bytes:
        sizes["State"] = f"{byte_size(recurrent_bytes)} a sequence, in recurrent layers"
    moved = "the weights and the recurrent state move" if recurrent_bytes else "the weights are read"
    sizes["Limit"] = (
        f"{report['limit_tokens_per_second']:.1f} tokens/s for one stream with no context, "
        f"if {moved} at a nominal {device['bytes_per_second'] / 1e9:.0f} GB/s"
    )
    return sizes | ({"Build": report["build"]} if report["build"] else {})


def _tokens(operation: _reports.PlannedOperation) -> str:
    return "{}-{}".format(*operation["tokens"])


def _write_kernels(report: _reports.Plan) -> None:
    output.write("\n")
    output.write_table(
        ["Operation", "Role", "Tokens", "Kernel", "Precision", "Problem"],
        (
            [row["op"], row["role"], _tokens(row), row["kernel"], row["precision"], row["problem"]]
            for row in report["operations"]
        ),
    )
    for part in report["unplanned"]:
        output.write(f"\nNot planned: {part['role']} ({part['problem']})\n{indent(part['reason'], '  ')}\n")


def _write_rejections(report: _reports.Plan) -> None:
    for row in report["operations"]:
        if not row["rejected"]:
            continue
        output.write(f"\n{row['role']} ({row['op']}), {_tokens(row)} tokens: {row['kernel']}\n")
        for rejected in row["rejected"]:
            output.write("".join(f"  {rejected['kernel']}: {reason}\n" for reason in rejected["reasons"]))

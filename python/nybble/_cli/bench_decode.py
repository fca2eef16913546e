"""`nybble bench decode`."""

from __future__ import annotations

import warnings
from typing import Annotated

import typer

from nybble import _arguments, _core, _options, _reports
from nybble._checkpoint import Checkpoint, is_built_in
from nybble._cli import options, output
from nybble._cli.bench_profile import write_profile
from nybble._cli.table_flags import with_table_flags
from nybble._terminal import byte_size, progress_bar


@with_table_flags("bench decode")
def decode(
    model: options.Model = options.BENCHMARK_MODEL,
    context: Annotated[
        int, typer.Option(metavar="N", help="Tokens in the KV cache before timing starts.")
    ] = 1024,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Steps to time.  [default: 256 on a GPU, 16 on the CPU]")
    ] = None,
    num_speculative_tokens: Annotated[
        str | None, typer.Option(metavar="K,K,...", help="Also time steps that verify K drafted tokens.")
    ] = None,
    acceptance_length: Annotated[
        float | None,
        typer.Option(
            metavar="L", help="Force the drafter's whole drafts to give L tokens a step, on average."
        ),
    ] = None,
    streams: Annotated[
        int, typer.Option(metavar="N", help="Sequences that decode at once, each after its own context.")
    ] = 1,
    *,
    given: _options.Options,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each kind of operation, with fusions on and off.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Time a whole model decoding. A built-in config gets generated weights."""
    context = _arguments.integer("--context", context)
    streams = _arguments.integer("--streams", streams)
    steps = None if max_tokens is None else _arguments.integer("--max-tokens", max_tokens)
    drafts = (
        options.parse_counts("--num-speculative-tokens", num_speculative_tokens)
        if num_speculative_tokens
        else []
    )
    if given["load_format"] == "auto" and is_built_in(model):
        given = {**given, "load_format": "dummy"}
    checkpoint = Checkpoint(model, **given)
    ranks = checkpoint.model.ranks

    def measure(fuse: bool, drafts: list[int], mhc_apart: bool = False) -> _reports.DecodeBenchmark:
        engine_options = _options.for_engine({**given, "fuse": fuse})
        weights = checkpoint.open_weights(engine_options, one_rank_alone=True)
        with progress_bar("Loading, then timing") as progress:
            return _core.bench_decode(
                weights,
                engine_options,
                context_tokens=context,
                output_tokens=steps,
                profile=profile,
                draft_lengths=drafts,
                streams=streams,
                mhc_apart=mhc_apart,
                acceptance_length=acceptance_length,
                progress=progress,
            )

    report = measure(fuse=given["fuse"], drafts=drafts)
    unfused = measure(fuse=False, drafts=[]) if profile and given["fuse"] else None
    fuses_mhc = any(role["role"] == "mhc_post_pre" for role in report["profile"])
    mhc_unfused = measure(fuse=True, drafts=[], mhc_apart=True) if fuses_mhc else None
    for message in report["warnings"]:
        warnings.warn(message, stacklevel=1)
    output.warn_if_below_floor([(report["step_microseconds"], report["floor_microseconds"])])
    if as_json:
        others = {"unfused": unfused, "mhc_unfused": mhc_unfused}
        output.write_json(
            {
                "model": model,
                "tensor_parallel_size": ranks,
                **report,
                **{key: run for key, run in others.items() if run},
            }
        )
        return
    _write_decode(model, ranks, report)
    if profile:
        write_profile(report, unfused, mhc_unfused)


def _write_decode(model: str, ranks: int, report: _reports.DecodeBenchmark) -> None:
    streams = report["streams"]
    facts = {
        "Model": f"{model} ({report['architecture']})",
        "Device": report["device"]["name"],
        **({"Share": f"the first of {ranks} ranks alone, without the link's time"} if ranks > 1 else {}),
        "Weights": f"{byte_size(report['weight_bytes'])} on the device, "
        f"{byte_size(report['checkpoint_bytes'])} in the checkpoint, "
        f"loaded in {report['load_seconds']:.1f} s",
        "Prefill": f"{report['prefill_tokens_per_second']:.1f} tokens/s "
        f"over {f'{streams} prompts of ' if streams > 1 else ''}{report['context_tokens']} tokens",
        "Decode": f"{report['tokens_per_second']:.1f} tokens/s, {report['step_microseconds']:.0f} µs a step "
        f"(median of {report['output_tokens']}, spread {report['spread']:.1%})",
        "Floor": f"{report['limit_tokens_per_second']:.1f} tokens/s, "
        f"{report['floor_microseconds']:.0f} µs a step ({streams * report['bytes_per_token'] / 1e6:.0f} MB "
        f"at {report['measured_bytes_per_second'] / 1e9:.1f} GB/s, measured)",
    }
    if routing := report["routing"]:
        facts["Experts"] = (
            "{experts_per_step:.1f} a layer in a step (uniform routing: {uniform_experts_per_step:.1f}), "
            "{experts_per_window:.1f} in {window_tokens} tokens (uniform: {uniform_experts_per_window:.1f})"
        ).format(**routing)
    if offload := report["offload"]:
        link, moved = offload["link_bytes_per_second"], offload["miss_bytes_per_second"]
        facts["Offloaded"] = (
            f"{offload['hit_rate']:.0%} hits, {offload['missed_bytes_per_step'] / 1e6:.0f} MB missed a step"
            + (f" at {moved / 1e9:.1f} GB/s" if moved else "")
            + f"; the link gives {link / 1e9:.1f} GB/s, measured"
        )
    for step in report["verify_steps"]:
        facts[f"Verify {step['draft_tokens']}"] = (
            f"{step['microseconds']:.0f} µs a step, "
            f"{step['microseconds'] / report['step_microseconds']:.2f} times a plain one"
        )
    for timing in report["drafting"]:
        facts["Adaptive drafts" if timing["adaptive"] else "Whole drafts"] = (
            "{tokens_per_second:.1f} tokens/s, {gain:.2f} times plain decoding; "
            "{step_microseconds:.0f} µs a step, which verifies {draft_length:.2f} tokens "
            "and gives {acceptance_length:.2f}"
        ).format(**timing, gain=timing["tokens_per_second"] / report["tokens_per_second"])
    output.write_facts(facts)

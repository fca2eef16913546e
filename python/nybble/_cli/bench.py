"""`nybble bench moe` and `nybble bench decode`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Annotated

import typer

from nybble import _arguments, _core
from nybble._checkpoint import Checkpoint, is_built_in
from nybble._cli import options, output
from nybble._cli.bench_profile import write_profile
from nybble._terminal import byte_size, note, progress_bar

_DEFAULT_MODEL = "qwen3-30b-a3b"
_GPU_TOKENS = [1, 8, 32, 128, 512, 2048, 8192]
_CPU_TOKENS = [1, 8, 32]


def moe(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help=f"Whose layer to time: {', '.join(_core.moe_shapes())}.")
    ] = _DEFAULT_MODEL,
    tokens: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="[default: 1 to 8192 on a GPU, 1 to 32 on the CPU]")
    ] = None,
    weight_format: Annotated[
        str | None,
        typer.Option("--format", metavar="nvfp4|mxfp4|fp8|bf16", help="Instead of the model's format."),
    ] = None,
    hidden: Annotated[
        int | None, typer.Option(metavar="N", help="Instead of the model's hidden size.")
    ] = None,
    width: Annotated[int | None, typer.Option(metavar="N", help="Instead of its experts' width.")] = None,
    experts: Annotated[
        int | None, typer.Option(metavar="N", help="Instead of its number of experts.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Instead of its experts per token.")] = None,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Give every expert the same number of tokens.")
    ] = False,
    skew: Annotated[
        float, typer.Option(metavar="X", help="Draw the r-th most popular expert in proportion to r^-X.")
    ] = 0,
    activations: Annotated[
        str,
        typer.Option(metavar="auto|bf16|fp16|fp8|fp4", help="auto is bf16 on a GPU and float32 on the CPU."),
    ] = "auto",
    no_fuse: options.RefusedNoFuse = False,
    device: options.Device = "auto",
    kernels: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="moe=NAME", help="Time this kernel. Repeat it to compare several."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time one MoE layer, from router logits to combined output."""
    if no_fuse:
        raise typer.BadParameter("a MoE layer is one operation, with no unfused form", param_hint="--no-fuse")
    shape = _moe_shape(model, weight_format, hidden=hidden, width=width, experts=experts, top_k=top_k)
    if shape != _core.moe_shapes()[model]:
        model = "custom"
    device = _arguments.text("--device", device)
    counts = _token_counts(tokens, device)
    with progress_bar("Timing") as progress:
        report = _core.bench_moe(
            shape,
            counts,
            device=device,
            kernels=_moe_kernels(kernels),
            skew=skew,
            balanced=balanced,
            activations=_arguments.text("--activations", activations),
            progress=progress,
        )
    timings = [timing for timing in report["timings"] if not timing["refusal"]]
    _warn_if_below_floor((timing["microseconds"], timing["floor_microseconds"]) for timing in timings)
    if as_json:
        output.write_json({"model": model, **report})
    else:
        _write_moe(model, report)


def decode(
    model: options.Model = _DEFAULT_MODEL,
    context: Annotated[
        int, typer.Option(metavar="N", help="Tokens in the KV cache before timing starts.")
    ] = 1024,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Steps to time.  [default: 256 on a GPU, 16 on the CPU]")
    ] = None,
    num_speculative_tokens: Annotated[
        str | None, typer.Option(metavar="K,K,...", help="Also time steps that verify K drafted tokens.")
    ] = None,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    activations: options.Activations = "auto",
    kv_cache_dtype: Annotated[
        str,
        typer.Option(
            metavar="auto|bf16|fp8_e4m3|fp8_e5m2|mxfp8|nvfp4|fp4_mx_block16",
            help="How the KV cache stores keys and values.",
        ),
    ] = "auto",
    no_fuse: options.NoFuse = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each kind of operation, with fusions on and off.")
    ] = False,
    load_format: options.LoadFormat = "auto",
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    kernels: options.Kernels = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Time a whole model decoding one stream. A built-in config gets generated weights."""
    context = _arguments.integer("--context", context)
    steps = None if max_tokens is None else _arguments.integer("--max-tokens", max_tokens)
    drafts = (
        options.parse_counts("--num-speculative-tokens", num_speculative_tokens)
        if num_speculative_tokens
        else []
    )
    if load_format == "auto" and is_built_in(model):
        load_format = "dummy"
    checkpoint = Checkpoint(
        model, revision=revision, load_format=load_format, quantize=quantize, quantize_head=quantize_head
    )

    def measure(fuse: bool, drafts: list[int]) -> _core.DecodeBenchmark:
        engine_options = _arguments.engine_options(
            device=device,
            activations=activations,
            kv_cache_dtype=kv_cache_dtype,
            fuse=fuse,
            gpu_memory_utilization=gpu_memory_utilization,
            kernels=options.parse_kernels(kernels),
        )
        weights = checkpoint.open_weights(engine_options)
        with progress_bar("Loading, then timing") as progress:
            return _core.bench_decode(
                weights,
                engine_options,
                context_tokens=context,
                output_tokens=steps,
                profile=profile,
                draft_lengths=drafts,
                progress=progress,
            )

    report = measure(fuse=not no_fuse, drafts=drafts)
    unfused = measure(fuse=False, drafts=[]) if profile and not no_fuse else None
    for message in report["warnings"]:
        warnings.warn(message, stacklevel=1)
    _warn_if_below_floor([(report["step_microseconds"], report["floor_microseconds"])])
    if as_json:
        output.write_json({"model": model, **report, **({"unfused": unfused} if unfused else {})})
        return
    _write_decode(model, report)
    if profile:
        write_profile(report, unfused)


def _warn_if_below_floor(times_and_floors: Iterable[tuple[float, float]]) -> None:
    if any(time < floor for time, floor in times_and_floors):
        warnings.warn(
            "a time is below its floor, which assumes that weights come from main memory: "
            "they fit in the caches, or the machine was busy while its limits were measured",
            stacklevel=1,
        )


def _moe_shape(model: str, weight_format: str | None, **sizes: int | None) -> _core.MoeShape:
    shapes = _core.moe_shapes()
    if model not in shapes:
        raise typer.BadParameter(f"{model!r} is not one of {', '.join(shapes)}", param_hint="MODEL")
    shape = shapes[model]
    if weight_format is not None:
        shape["format"] = _arguments.text("--format", weight_format)
    for name in ("hidden", "width", "experts", "top_k"):
        if sizes[name] is not None:
            shape[name] = _arguments.integer(name, sizes[name])
    return shape


def _token_counts(tokens: str | None, device: str) -> list[int]:
    if tokens is None:
        on_gpu = device in ("auto", "cuda") and _core.why_unavailable("cuda") is None
        return _GPU_TOKENS if on_gpu else _CPU_TOKENS
    return options.parse_counts("--tokens", tokens)


def _moe_kernels(choices: list[str] | None) -> list[str]:
    pairs = [options.parse_kernel(choice) for choice in choices or []]
    if any(operation != "moe" for operation, _ in pairs):
        raise typer.BadParameter("this benchmark runs only the operation 'moe'", param_hint="--kernel")
    return [_arguments.text("--kernel", kernel) for _, kernel in pairs]


def _write_moe(model: str, report: _core.MoeBenchmark) -> None:
    output.write_facts(
        {
            "Layer": "{model}: {format}, hidden {hidden}, width {width}, {top_k} of {experts} experts".format(
                model=model, **report["shape"]
            ),
            "Activations": report["activations"],
            "Device": report["device"]["name"],
            "Measured": f"{report['measured_bytes_per_second'] / 1e9:.1f} GB/s, "
            f"{report['measured_flops_per_second'] / 1e12:.3g} TFLOP/s",
        }
    )
    output.write("\n")
    figures = ["Tokens", "Time µs", "Floor µs", "Time/floor", "Spread", "Experts", "Error"]
    timings = [timing for timing in report["timings"] if not timing["refusal"]]
    quantizes = any(timing["quantizes_activations"] for timing in timings)
    if quantizes:
        figures.append("Exact error")
    output.write_table(
        [*figures, "Kernel"], [_moe_row(timing, quantizes) for timing in timings], numeric=figures
    )
    if quantizes:
        note(
            "For a kernel that quantises activations, the floor assumes twice the measured TFLOP/s, or four "
            "times for NVFP4. Error is against a reference that quantises alike, and Exact error against one "
            "that does not."
        )
    for timing in report["timings"]:
        if timing["refusal"]:
            note(f"{timing['kernel']} did not run at {timing['tokens']} tokens: {timing['refusal']}")


def _moe_row(timing: _core.MoeTiming, with_exact_error: bool) -> list[str]:
    return [
        str(timing["tokens"]),
        f"{timing['microseconds']:.1f}",
        f"{timing['floor_microseconds']:.1f}",
        f"{timing['microseconds'] / timing['floor_microseconds']:.2f}",
        f"{timing['spread']:.1%}",
        f"{timing['experts_touched']:.1f}",
        f"{timing['relative_error']:.4f}",
        *([f"{timing['exact_relative_error']:.4f}"] if with_exact_error else []),
        timing["kernel"],
    ]


def _write_decode(model: str, report: _core.DecodeBenchmark) -> None:
    facts = {
        "Model": f"{model} ({report['architecture']})",
        "Device": report["device"]["name"],
        "Weights": f"{byte_size(report['weight_bytes'])} on the device, "
        f"{byte_size(report['checkpoint_bytes'])} in the checkpoint, "
        f"loaded in {report['load_seconds']:.1f} s",
        "Prefill": f"{report['prefill_tokens_per_second']:.1f} tokens/s "
        f"over {report['context_tokens']} tokens",
        "Decode": f"{report['tokens_per_second']:.1f} tokens/s, {report['step_microseconds']:.0f} µs a step "
        f"(median of {report['output_tokens']}, spread {report['spread']:.1%})",
        "Floor": f"{report['limit_tokens_per_second']:.1f} tokens/s, "
        f"{report['floor_microseconds']:.0f} µs a step ({report['bytes_per_token'] / 1e6:.0f} MB "
        f"at {report['measured_bytes_per_second'] / 1e9:.1f} GB/s, measured)",
    }
    if routing := report["routing"]:
        facts["Experts"] = (
            "{experts_per_step:.1f} a layer in a step (uniform routing: {uniform_experts_per_step:.1f}), "
            "{experts_per_window:.1f} in {window_tokens} tokens (uniform: {uniform_experts_per_window:.1f})"
        ).format(**routing)
    for step in report["verify_steps"]:
        facts[f"Verify {step['draft_tokens']}"] = (
            f"{step['microseconds']:.0f} µs a step, "
            f"{step['microseconds'] / report['step_microseconds']:.2f} times a plain one"
        )
    output.write_facts(facts)

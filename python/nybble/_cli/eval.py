"""`nybble eval`. Each command imports its own work, which is slow to import."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nybble._cli import options, output
from nybble._core import Error
from nybble._eval.model import LocalModel, ModelSettings
from nybble._terminal import note, progress_bar

if TYPE_CHECKING:
    from nybble._eval.completers import Completer
    from nybble._eval.gsm8k import Problem

_GSM8K = "hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet"
_GSM8K_SHOTS = "hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet"
_WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/test-00000-of-00001.parquet"

_Data = Annotated[
    str, typer.Option(metavar="SOURCE", help="A file, a folder, or hf://datasets/OWNER/NAME/FILE.")
]


def _number(explanation: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", min=least, max=2**24, help=explanation)


def gsm8k(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A folder or a Hugging Face id; or its name on the server."),
    ] = None,
    data: _Data = _GSM8K,
    shot_data: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="[default: the training file beside --data, or else the Hub's]"),
    ] = None,
    num_questions: Annotated[int | None, _number("Take the first N problems.  [default: all]")] = None,
    num_shots: Annotated[int, _number("Worked examples before each problem.", least=0)] = 5,
    max_tokens: Annotated[int, _number("The longest reply.")] = 256,
    max_concurrency: Annotated[int, _number("The most problems under way at a time.")] = 64,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Ask this OpenAI-compatible server instead.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="OPENAI_API_KEY", help="For the server.")
    ] = None,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    activations: options.Activations = "auto",
    kv_cache_dtype: options.KvCacheDtype = "auto",
    kernels: options.Kernels = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Score few-shot answers to grade-school maths problems."""
    from nybble._eval.gsm8k import evaluate, read_problems
    from nybble._eval.sources import find_file, training_source

    settings = ModelSettings(
        model=model or "",
        revision=revision,
        device=device,
        gpu_memory_utilization=gpu_memory_utilization,
        quantize=quantize,
        quantize_head=quantize_head,
        activations=activations,
        kv_cache_dtype=kv_cache_dtype,
        kernels=options.parse_kernels(kernels),
    )
    completer = _completer(settings, base_url, api_key)
    problems = read_problems(find_file(data, "test"))[:num_questions]
    if num_questions and len(problems) < num_questions:
        note(f"warning: {data} has only {len(problems)} problems")
    shot_data = shot_data or training_source(data) or _GSM8K_SHOTS
    shots = _read_shots(shot_data, num_shots)
    with progress_bar("Problems") as progress:
        report = evaluate(
            completer, problems, shots, max_tokens=max_tokens, concurrency=max_concurrency, progress=progress
        )
    report = {"data": data, "shot_data": shot_data if shots else None, **report}
    (output.write_json if as_json else _write_gsm8k)(report)


def _completer(settings: ModelSettings, base_url: str | None, api_key: str | None) -> "Completer":
    from nybble._eval.completers import LocalCompleter, ServerCompleter

    if base_url is None:
        if not settings.model:
            raise typer.BadParameter("give a model, or a server with --base-url", param_hint="MODEL")
        return LocalCompleter(LocalModel(settings))
    for name, default in vars(ModelSettings(model=settings.model)).items():
        if getattr(settings, name) != default:
            option = "--" + name.replace("_", "-").replace("kernels", "kernel")
            raise typer.BadParameter("it is for a local model, and not for --base-url", param_hint=option)
    if api_key and not api_key.isprintable():
        raise typer.BadParameter("it has a character that a header cannot carry", param_hint="--api-key")
    return ServerCompleter(base_url.rstrip("/").removesuffix("/v1"), settings.model, api_key)


def _read_shots(source: str, count: int) -> "list[Problem]":
    from nybble._eval.gsm8k import read_problems
    from nybble._eval.sources import find_file

    try:
        shots = read_problems(find_file(source, "train"))[:count] if count else []
    except Error as error:
        raise Error(f"cannot read the shots, which --shot-data names: {error}") from error
    if len(shots) < count:
        raise Error(f"--num-shots is {count}, and {source} has only {len(shots)} problems")
    return shots


def perplexity(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face id.")],
    data: _Data = _WIKITEXT,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Where records hold their text. May be repeated."),
    ] = None,
    num_passages: Annotated[int, _number("Consecutive passages, from the start of the text.")] = 32,
    passage_tokens: Annotated[int, _number("The length of each.", least=2)] = 512,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The unquantised model to compare with.  [default: MODEL as stored, if options change it]",
        ),
    ] = None,
    reference_logits: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep the reference's logits here, and reuse them next time."),
    ] = None,
    no_reference: Annotated[bool, typer.Option("--no-reference", help="Measure perplexity alone.")] = False,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
    activations: options.Activations = "auto",
    kv_cache_dtype: options.KvCacheDtype = "auto",
    kernels: options.Kernels = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, and KL divergence from the unquantised model."""
    from nybble._eval.passages import read_corpus
    from nybble._eval.perplexity import evaluate
    from nybble._eval.sources import find_file

    if no_reference and (reference or reference_logits):
        raise typer.BadParameter("another option asks for a reference", param_hint="--no-reference")
    settings = ModelSettings(
        model=model,
        revision=revision,
        device=device,
        gpu_memory_utilization=gpu_memory_utilization,
        quantize=quantize,
        quantize_head=quantize_head,
        activations=activations,
        kv_cache_dtype=kv_cache_dtype,
        kernels=options.parse_kernels(kernels),
    )
    compares = not no_reference and (reference or reference_logits or settings != settings.as_stored())
    text = read_corpus(find_file(data, "test"), fields or [])
    report = evaluate(
        LocalModel(settings),
        text,
        count=num_passages,
        length=passage_tokens,
        reference=LocalModel(settings.as_stored(reference)) if compares else None,
        reference_file=reference_logits,
    )
    (output.write_json if as_json else _write_perplexity)({"data": data, **report})


def _write_gsm8k(report: dict[str, Any]) -> None:
    facts = {
        "Model": _describe(report),
        "Data": "{problems} problems of {data}, with {shots} shots".format(**report),
        "Accuracy": f"{_figure(report, 'accuracy', '.1%')}, {report['correct']} correct",
        "Replies": "{cut_short} cut at {max_tokens} tokens, {without_number} with no number".format(**report),
    }
    output.write_facts(facts)
    note("Wrote {output_tokens} tokens in {seconds:.1f} s".format(**report))


def _write_perplexity(report: dict[str, Any]) -> None:
    facts = {
        "Model": _describe(report),
        "Data": "{passages} x {passage_tokens} tokens of {data}".format(**report),
        "Perplexity": _figure(report, "perplexity", ".3f"),
    }
    if report["reference"]:
        facts |= {
            "Reference": _describe(report["reference"]),
            "Its perplexity": _figure(report, "reference_perplexity", ".3f"),
            "Perplexity ratio": _figure(report, "perplexity_ratio", ".4f"),
            "KL divergence, nats": _figure(report, "kl_divergence", ".3g"),
            "Same top token": _figure(report, "same_top_token", ".1%"),
            "Logit error": "median {median_logit_error:.2g}, 90th percentile {p90_logit_error:.2g}".format(
                **report
            ),
        }
    output.write_facts(facts)


def _describe(model: dict[str, Any]) -> str:
    if "base_url" in model:
        return "{model} at {base_url}".format(**model)
    weights, precisions = (" and ".join(model[name]) for name in ("weight_formats", "precisions"))
    return (
        f"{model['model']} on {model['device']}: {weights} weights, {model['kv_cache_dtype']} KV cache, "
        f"products in {precisions}"
    )


def _figure(report: dict[str, Any], name: str, form: str) -> str:
    value, interval = format(report[name], form), report[f"{name}_interval"]
    return f"{value} (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else value

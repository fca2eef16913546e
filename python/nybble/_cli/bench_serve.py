"""`nybble bench serve`."""

import math
import re
import secrets
import warnings
from typing import Annotated, Any

import typer

from nybble import _arguments
from nybble._cli import options, output
from nybble._core import Error
from nybble._terminal import note, progress_bar

_ENDPOINTS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "End to end"}
_CAUSES_SHOWN = 5


def _count(explanation: str) -> Any:
    return typer.Option(metavar="N", min=1, max=2**24, help=explanation)


def serve(
    input_len: Annotated[int, _count("Tokens in each prompt.")] = 1024,
    output_len: Annotated[int, _count("Tokens in each reply.")] = 128,
    num_prompts: Annotated[int, _count("Requests to send.")] = 1000,
    request_rate: Annotated[
        float, typer.Option(metavar="X", help="Requests a second, as a Poisson process. inf is all at once.")
    ] = math.inf,
    max_concurrency: Annotated[int | None, _count("The most requests open at a time.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Instead of --host and --port.")] = None,
    host: Annotated[str, typer.Option(metavar="NAME", help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The server's port.")] = 8000,
    endpoint: Annotated[
        str, typer.Option(metavar="completions|chat", help="Or a path, such as /v1/chat/completions.")
    ] = "completions",
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the first that /v1/models lists]")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A folder or Hugging Face id. With it, prompts are text, not ids."),
    ] = None,
    vocab_size: Annotated[int, _count("Prompts of token ids use those below this.")] = 32000,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="[default: the server's]")] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Of prompts and arrivals.  [default: a new one each run]"),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="OPENAI_API_KEY", help="Sent as a bearer token.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time a running OpenAI-compatible server under many streamed requests."""
    # Slow to import, and other commands do not need them.
    from nybble._load.benchmark import Settings, run_benchmark
    from nybble._load.client import Client

    if not request_rate > 0:
        raise typer.BadParameter("it must be above 0", param_hint="--request-rate")
    if temperature is not None and not math.isfinite(temperature):
        raise typer.BadParameter("it must be a finite number", param_hint="--temperature")
    if api_key and not api_key.isprintable():
        raise typer.BadParameter("it has a character that a header cannot carry", param_hint="--api-key")
    settings = Settings(
        endpoint=_path(endpoint),
        input_len=input_len,
        output_len=output_len,
        num_prompts=num_prompts,
        request_rate=request_rate,
        max_concurrency=max_concurrency,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        temperature=temperature,
        # With a fixed default, a second run would find its prompts in the server's prefix cache.
        seed=secrets.randbits(32) if seed is None else seed,
    )
    client = Client(_server_url(host, port) if base_url is None else base_url, api_key)
    with progress_bar("Requests") as progress:
        report = run_benchmark(client, model and _arguments.text("--model", model), settings, progress)
    for message in report["warnings"]:
        warnings.warn(message, stacklevel=1)
    if report["completed"]:
        (output.write_json if as_json else _write)(report)
    if report["failed"]:
        for cause, count in list(report["failures"].items())[:_CAUSES_SHOWN]:
            note(f"{count} failed: {cause}")
        raise Error(f"{report['failed']} of {num_prompts} requests failed")


def _path(endpoint: str) -> str:
    path = _ENDPOINTS.get(endpoint, endpoint)
    if not re.fullmatch(r"(/[\w.~%:-]+)*/completions", path, re.ASCII):
        raise typer.BadParameter(
            f"{endpoint!r} is not completions, chat or a path that ends in /completions",
            param_hint="--endpoint",
        )
    return path


def _server_url(host: str, port: int) -> str:
    return f"http://[{host.strip('[]')}]:{port}" if ":" in host else f"http://{host}:{port}"


def _write(report: dict[str, Any]) -> None:
    facts = {
        "Server": "{model} at {base_url}{endpoint}",
        "Requests": "{completed} answered and {failed} failed in {duration:.2f} s, with seed {seed}",
        "Tokens": "{total_input_tokens} in ({cached_input_tokens} reported as cached), "
        "{total_output_tokens} out in {total_events} events",
        "Throughput": "{request_throughput:.2f} requests/s, {output_throughput:.1f} output tokens/s, "
        "{total_token_throughput:.1f} total tokens/s",
    }
    output.write_facts({name: fact.format(**report) for name, fact in facts.items()})
    output.write("\n")
    figures = ["Mean", "Median", "P99"]
    rows = [
        [title, *(_milliseconds(report[f"{figure.lower()}_{name}_ms"]) for figure in figures)]
        for name, title in _LATENCIES.items()
    ]
    output.write_table(["Milliseconds", *figures], rows, numeric=figures)


def _milliseconds(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}"

"""`nybble serve`."""

import json
import math
import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from nybble import _arguments, _core, _options
from nybble._checkpoint import Checkpoint
from nybble._cli import options, vllm_flags
from nybble._cli.table_flags import with_table_flags
from nybble._cli.vllm_line import VllmLine
from nybble._core import Error
from nybble._sampling import GenerationDefaults
from nybble._serving_limits import serving_limits
from nybble._terminal import byte_size, note, progress_bar
from nybble._text.codec import TextCodec

if TYPE_CHECKING:
    from nybble._server.service import ServedModel

EPILOG = "vLLM's other flags are accepted where they agree with what nybble does, and else refused by name."

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_KEY_VARIABLES = ("NYBBLE_API_KEY", "VLLM_API_KEY")


@with_table_flags("serve")
def serve(
    context: typer.Context,
    model: options.Model,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 serves other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Require this key on every route but /health and /ping. May be repeated. "
            "Without it, NYBBLE_API_KEY or VLLM_API_KEY is read.",
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Web pages from here may use the server. May be repeated."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name by which clients reach the server. May be repeated."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The name in the API, instead of MODEL. Several may follow."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FOLDER|ID", help="Take the tokenizer and its template from here.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE|TEXT", help="Replaces the tokenizer's chat template.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help='Defaults for the chat template\'s variables, such as {"enable_thinking": false}.',
        ),
    ] = None,
    *,
    given: _options.Options,
    max_queued_requests: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Sequences, waiting or running, past which requests get 429."),
    ] = 16384,
    shutdown_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long SIGTERM waits for open requests.")
    ] = 300,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Makes the seeds of the requests that bring none.")
    ] = None,
    ssl_certfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM certificate and its chain.")
    ] = None,
    ssl_keyfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="Its private key, unless that file has it.")
    ] = None,
    log_level: Annotated[str, typer.Option(metavar="LEVEL", help=f"{', '.join(_LOG_LEVELS)}.")] = "info",
    disable_log_stats: Annotated[
        bool, typer.Option("--disable-log-stats", help="Log no periodic line of the load.")
    ] = False,
    disable_uvicorn_access_log: Annotated[
        bool, typer.Option("--disable-uvicorn-access-log", help="Log no line for each request.")
    ] = False,
    # Only for the help: `ServeCommand` has already read it.
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="YAML with any of these options, and the model.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    # aiohttp is slow to import, and no other command needs it.
    from nybble._server import log
    from nybble._server.access import Access
    from nybble._server.listener import Listener
    from nybble._server.server import Server
    from nybble._server.service import Service
    from nybble._server.tls import open_tls

    line: VllmLine = context.obj
    with _beside_refusals(line):
        keys = _api_keys(api_key)
        if not math.isfinite(shutdown_timeout):
            raise Error("--shutdown-timeout must be a finite number of seconds")
        if log_level not in _LOG_LEVELS:
            raise Error(f"--log-level must be one of {', '.join(_LOG_LEVELS)}, not '{log_level}'")
        for_engine = engine_options(given)
        listener = Listener(host, port, open_tls(ssl_certfile, ssl_keyfile))
        hosts = _listed("--allowed-hosts", allowed_hosts)
        access = Access(
            keys=keys,
            origins=_listed("--allowed-origins", allowed_origins),
            # Other machines know a server by names that it cannot know.
            hosts=[*hosts, host] if hosts or listener.is_local else None,
        )
        checkpoint = _open_checkpoint(model, given, line)
        codec = open_codec(checkpoint, tokenizer, chat_template)
        for flag, value in line.for_the_model.items():
            line.refuse(f"{flag} {value}", vllm_flags.why_not_parser(flag, value, codec))
        served = served_model(
            checkpoint,
            codec,
            names=served_model_name,
            tokenizer=tokenizer,
            default_chat_template_kwargs=default_chat_template_kwargs,
        )
    if not keys and not listener.is_local:
        warnings.warn(f"anyone who can reach {listener.url} may use it: consider --api-key", stacklevel=1)

    engine, loaded_at = load_engine(checkpoint, for_engine)
    service = Service(served, engine, max_queued_requests, seed)
    server = Server(service, listener, access=access, drain_seconds=shutdown_timeout)
    log.load_logger.disabled = disable_log_stats
    log.request_logger.disabled = disable_uvicorn_access_log
    with log.logging_to_standard_error(log_level) as handler:

        def announce() -> None:
            seconds = time.perf_counter() - loaded_at
            handler.write_line(f"Ready on {listener.url} ({seconds:.1f} s after the weights loaded)")

        server.run_as_process(announce)


@contextmanager
def _beside_refusals(line: VllmLine) -> Iterator[None]:
    """Ends with all of the line's refusals in one error, and with any other that cut the checks short."""
    try:
        yield
    except Error as error:
        if not line.refusals:
            raise
        line.refuse("besides", str(error))
    line.raise_refusals()


def _open_checkpoint(model: str, given: _options.Options, line: VllmLine) -> Checkpoint:
    checkpoint = Checkpoint(model, **given)
    if method := line.for_the_model.get("--quantization"):
        if vllm_flags.quantizes_to_fp8(method, checkpoint) and given["quantize"] in (None, "fp8"):
            return Checkpoint(model, **{**given, "quantize": "fp8"})
        line.refuse(f"--quantization {method}", vllm_flags.why_not_quantization(method, checkpoint))
    return checkpoint


def engine_options(given: _options.Options) -> _options.EngineOptions:
    if reason := _core.why_unavailable(_arguments.text("device", given["device"])):
        raise Error(reason)
    return _options.for_engine({**given, **serving_limits(_core.describe_device(given["device"]), given)})


def served_model(
    checkpoint: Checkpoint,
    codec: TextCodec,
    *,
    names: list[str] | None,
    tokenizer: str | None,
    default_chat_template_kwargs: str | None,
) -> "ServedModel":
    from nybble._server.conversation.variables import default_variables
    from nybble._server.service import ServedModel

    return ServedModel(
        names=[_arguments.text("--served-model-name", name) for name in names or [checkpoint.name]],
        location=checkpoint.name,
        tokenizer_location=_arguments.text("--tokenizer", tokenizer or checkpoint.name),
        vocabulary=checkpoint.model.vocabulary,
        codec=codec,
        defaults=GenerationDefaults(checkpoint.folder, always_sample=True),
        variables=default_variables(codec, default_chat_template_kwargs),
    )


def _api_keys(given: list[str] | None) -> list[str]:
    """typer would take an empty variable for an unset one, and the server would then be open to all."""
    source, keys = "--api-key", given or []
    if not keys and (variables := [name for name in _KEY_VARIABLES if name in os.environ]):
        source, keys = variables[0], [os.environ[variables[0]]]
    if any(not key or key != key.strip() for key in keys):
        raise Error(f"{source} must not be empty, or start or end with a space")
    return keys


def _listed(option: str, values: list[str] | None) -> list[str]:
    """Each value may hold several: between commas, or in a JSON list as vLLM takes them."""
    items: list[object] = []
    for value in values or ():
        try:
            items += json.loads(value) if re.match(r'\s*\[\s*["\]]', value) else value.split(",")
        except ValueError as error:
            raise Error(f"{option} is not a valid JSON list: {error}") from error
    return [_arguments.text(option, item).strip() for item in items]


def open_codec(checkpoint: Checkpoint, tokenizer: str | None, chat_template: str | None) -> TextCodec:
    """Reads the files now, so that a bad one is refused before the weights load."""
    codec = checkpoint.open_text(tokenizer, chat_template)
    if not codec.has_tokenizer:
        if chat_template is not None or not checkpoint.is_dummy:
            raise Error(f"{checkpoint.name} has no tokenizer.json: name a tokenizer with --tokenizer")
        note("There is no tokenizer, so prompts must be token ids and replies have no text. See --tokenizer.")
    elif not codec.has_chat_template:
        note("There is no chat template, so only plain text can be completed. See --chat-template.")
    return codec


def load_engine(checkpoint: Checkpoint, for_engine: _options.EngineOptions) -> tuple[_core.Engine, float]:
    """The engine, warmed up, and the time at which its last weights had loaded."""
    ranks = checkpoint.open_weights(for_engine).ranks
    started_at = loaded_at = time.perf_counter()
    with progress_bar("Loading") as show:

        def progress(done: int, total: int) -> None:
            nonlocal loaded_at
            loaded_at = time.perf_counter()
            show(done, total)

        engine = checkpoint.load(for_engine, progress)
    for message in engine.warnings:
        warnings.warn(message, stacklevel=1)
    share = f", as the first of {ranks} ranks," if ranks > 1 else ""
    note(
        f"Loaded {byte_size(engine.weight_bytes)} on {engine.device['name']}{share} "
        f"in {loaded_at - started_at:.1f} s; a request may have {engine.max_model_len} tokens"
    )
    if capacity := engine.plan()["capacity"]:
        requests = capacity["contexts"][-1]["requests"]
        note(f"The KV cache holds {capacity['kv_cache_tokens']} tokens: {requests} of those requests")
    engine.warm_up()
    return engine, loaded_at

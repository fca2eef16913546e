"""One run of the serving benchmark, from its settings to its report."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np

from nybble._checkpoint import _tokenizer_folder
from nybble._core import Error
from nybble._load import report, workload
from nybble._load.client import Client, ServedModel
from nybble._open_files import raise_open_file_limit
from nybble._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Settings:
    endpoint: str  # A path, such as /v1/completions.
    input_len: int
    output_len: int
    num_prompts: int
    request_rate: float
    max_concurrency: int | None
    tokenizer: str | None
    vocab_size: int
    temperature: float | None
    seed: int

    @property
    def is_chat(self) -> bool:
        return self.endpoint.endswith("/chat/completions")


def run_benchmark(
    client: Client, model_name: str | None, settings: Settings, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    model = _choose_model(client, model_name)
    random = np.random.default_rng(settings.seed)
    # All encoded beforehand, so that the timed part only sends and reads.
    bodies = [_body(model.id, prompt, settings) for prompt in _prompts(random, model, settings)]
    arrivals = workload.arrival_seconds(random, len(bodies), settings.request_rate)
    raise_open_file_limit()
    run = client.run(settings.endpoint, bodies, arrivals, settings.max_concurrency or len(bodies), progress)
    figures = report.summarize(run, input_length=settings.input_len, output_length=settings.output_len)
    return {"model": model.id, "base_url": client.base_url, **asdict(settings), **figures}


def _choose_model(client: Client, name: str | None) -> ServedModel:
    models = client.list_models()
    if name is not None:
        return next((model for model in models if model.id == name), ServedModel(name))
    if not models:
        raise Error(f"{client.base_url}/v1/models lists no model: name one with --model")
    return models[0]


def _prompts(
    random: np.random.Generator, model: ServedModel, settings: Settings
) -> Sequence[str | list[int]]:
    count, length = settings.num_prompts, settings.input_len
    if settings.tokenizer is not None:
        tokenizer = Tokenizer(_tokenizer_folder(settings.tokenizer))
    elif not settings.is_chat:
        return workload.token_prompts(random, count, length, list(range(settings.vocab_size)))
    else:
        try:
            tokenizer = Tokenizer(_tokenizer_folder(model.root or model.id))
        except Error as error:
            raise Error(f"chat takes text, so give --tokenizer. The model's own failed: {error}") from error
    return workload.text_prompts(random, count, length, tokenizer, add_special_tokens=not settings.is_chat)


def _body(model: str, prompt: str | list[int], settings: Settings) -> bytes:
    body: dict[str, Any] = {
        "model": model,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if settings.is_chat:
        body.update(messages=[{"role": "user", "content": prompt}], max_completion_tokens=settings.output_len)
    else:
        body.update(prompt=prompt, max_tokens=settings.output_len)
    if settings.temperature is not None:
        body["temperature"] = settings.temperature
    return msgspec.json.encode(body)

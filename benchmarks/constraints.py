"""Times decoding with and without a JSON Schema, on generated weights."""

import argparse
import math
import random
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers

from nybble import _core, _options
from nybble._checkpoint import Checkpoint
from nybble._constraints.compiler import GrammarCompiler
from nybble._constraints.kinds import JsonSchema
from nybble._text.codec import TextCodec

_PROMPT_TOKENS = 16
_STRING_TOKENS = 8


def records(text: dict[str, Any]) -> dict[str, Any]:
    """More records than any run has tokens for."""
    fields = {
        "name": text,
        "role": {"enum": ["admin", "editor", "viewer"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "joined": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
        "is_active": {"type": "boolean"},
        "note": {"anyOf": [text, {"type": "null"}]},
    }
    record = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": 1000}


# A string near its maxLength has the slowest masks of any common keyword.
SCHEMAS = {
    "records": records({"type": "string"}),
    "records, maxLength 40": records({"type": "string", "maxLength": 40}),
}


def full_sized_codec(checkpoint: Checkpoint, sources: list[str]) -> TextCodec:
    """Masks are slowest over real tokens, with their quotes and brackets. Made-up words fill what is left."""
    tokens: dict[str, None] = {}
    for source in sources:
        own = checkpoint.open_text(source).tokenizer.backend.get_vocab(with_added_tokens=False)
        tokens |= dict.fromkeys(sorted(own, key=own.__getitem__))
    size, letters = checkpoint.model.vocabulary, random.Random(0)
    print(f"{min(len(tokens), size)} of the {size} tokens are real\n")
    while len(tokens) < size:
        tokens["\u0120" + "".join(letters.choices(string.ascii_lowercase, k=letters.randint(3, 8)))] = None
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(tokens, range(size), strict=False)), []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(str(Path(folder, "tokenizer.json")), pretty=False)
        return checkpoint.open_text(folder)


def step_seconds(engine: _core.Engine, prompts: list[list[int]], tokens: int, **settings: Any) -> float:
    """From the first outputs to the last, so the first mask is left out with the prompts."""
    requests = [
        (prompt, _core.SamplingParameters(max_tokens=tokens, ignore_eos=True, seed=seed, **settings))
        for seed, prompt in enumerate(prompts)
    ]
    marks = [(time.perf_counter(), engine.statistics()["steps"])]
    unfinished = len(engine.add_requests(requests))
    while unfinished:
        outputs = engine.take_outputs(60)
        marks.append((time.perf_counter(), engine.statistics()["steps"]))
        for output in outputs:
            if output.finish_reason not in (None, "length"):
                raise SystemExit(f"a request ended early: {output.error or output.finish_reason}")
            unfinished -= output.finish_reason is not None
    # A tiny model may be done before its first outputs are taken. That run is timed whole.
    (start, first_step), (end, last_step) = marks[1 if len(marks) > 2 else 0], marks[-1]
    return (end - start) / max(last_step - first_step, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a built-in config, or a folder with a config.json")
    parser.add_argument("tokenizers", nargs="+", help="byte-level ones: Hugging Face ids, or folders")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    checkpoint = Checkpoint(arguments.model, load_format="dummy")
    codec = full_sized_codec(checkpoint, arguments.tokenizers)
    options = _options.for_engine(
        {
            "device": arguments.device,
            "max_num_seqs": max(arguments.streams),
            "max_model_len": _PROMPT_TOKENS + arguments.tokens,
        }
    )
    model = checkpoint.open_weights(options)
    engine = _core.Engine(model, options)
    engine.warm_up()

    compiler = GrammarCompiler(codec, model.vocabulary)
    # Generated weights find all tokens about as likely, and would hardly ever close a string.
    (quote,) = codec.token_ids('"', add_special_tokens=False)
    bias = [(quote, math.log(model.vocabulary / _STRING_TOKENS))]
    variants: dict[str, dict[str, Any]] = {"none": {}} | {
        name: {"grammar": compiler.compile(JsonSchema(schema)), "logit_bias": bias}
        for name, schema in SCHEMAS.items()
    }

    source = random.Random(0)
    print("| Streams | Schema | ms a step | Range | Cost |\n|---|---|---|---|---|")
    for streams in arguments.streams:
        prompts = [source.choices(range(model.vocabulary), k=_PROMPT_TOKENS) for _ in range(streams)]
        times: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(arguments.repeats):
            for name, settings in variants.items():
                times[name].append(1000 * step_seconds(engine, prompts, arguments.tokens, **settings))
        for name, own in times.items():
            median = statistics.median(own)
            cost = median / statistics.median(times["none"]) - 1
            print(
                f"| {streams} | {name} | {median:.3f} | {min(own):.3f} to {max(own):.3f} | {cost:+.1%} |",
                flush=True,
            )
    engine.stop()


if __name__ == "__main__":
    main()

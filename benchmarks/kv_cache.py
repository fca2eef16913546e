"""Measures how far each type of KV cache moves a trained model's logits."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nybble
from benchmarks.options import positive

_TYPES = ["bf16", "fp8_e4m3", "fp8_e5m2", "mxfp8", "nvfp4", "fp4_mx_block16"]

Logits = npt.NDArray[np.float32]  # [tokens, vocabulary]


def read_passages(path: Path, model: str, count: int, length: int) -> list[list[int]]:
    """Consecutive runs of tokens from a text file, or from the values of a JSON-lines file's records."""
    text = path.read_text()
    if path.suffix == ".jsonl":
        text = "\n\n".join("\n".join(map(str, json.loads(line).values())) for line in text.splitlines())
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    if len(tokens) < count * length:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and {count * length} are needed")
    return [tokens[start : start + length] for start in range(0, count * length, length)]


@torch.no_grad()
def exact_logits(model: str, passages: list[list[int]]) -> Logits:
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return np.concatenate([oracle(torch.tensor([passage])).logits[0].numpy() for passage in passages])


def table_row(name: str, actual: Logits, exact: Logits, passages: list[list[int]]) -> str:
    errors = np.linalg.norm(actual - exact, axis=1) / np.linalg.norm(exact, axis=1)
    same_top = np.mean(actual.argmax(axis=1) == exact.argmax(axis=1))
    logprobs, exact_logprobs = (torch.from_numpy(logits).log_softmax(1) for logits in (actual, exact))
    divergence = (exact_logprobs.exp() * (exact_logprobs - logprobs)).sum(1).mean()
    tokens = torch.tensor(passages)
    of_next_tokens = logprobs.view(*tokens.shape, -1)[:, :-1].gather(2, tokens[:, 1:, None])
    perplexity = of_next_tokens.mean().neg().exp()
    return (
        f"| {name} | {np.median(errors):.2g} | {np.quantile(errors, 0.9):.2g} | {divergence:.2g} "
        f"| {same_top:.1%} | {perplexity:.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, or a .jsonl file such as GSM8K's test set")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--passages", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=512, help="of each passage")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*keeps 4 bits")

    passages = read_passages(options.text, options.model, options.passages, options.tokens)
    exact = exact_logits(options.model, passages)
    print("| KV cache | Median error | 90th percentile | Mean KL, nats | Same top token | Perplexity |")
    print("|---|---|---|---|---|---|")
    print(table_row("transformers in float32", exact, exact, passages), flush=True)
    for name in _TYPES:
        llm = nybble.LLM(options.model, options.device, kv_cache_dtype=name, max_model_len=options.tokens + 1)
        actual = np.concatenate([llm.logits(passage) for passage in passages])
        del llm  # or two copies of the weights would be resident
        print(table_row(f"`{name}`", actual, exact, passages), flush=True)


if __name__ == "__main__":
    main()

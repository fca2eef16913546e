"""A model's replies to GSM8K's questions, and what transformers computes on them."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import nybble

HELD_OUT = 200  # The first questions, on which no head is trained.
_LONGEST_PROMPT = 448
_TEXTS_A_PASS = 32


def make_parser(description: str | None, *, max_num_seqs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("head", type=Path, help="the head's folder")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--max-num-seqs", type=int, default=max_num_seqs)
    return parser


def read_conversations(path: Path) -> list[list[dict[str, str]]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]


def open_engine(options: argparse.Namespace, speculative_config: dict[str, Any] | None = None) -> nybble.LLM:
    return nybble.LLM(
        options.model,
        options.device,
        max_model_len=_LONGEST_PROMPT + options.max_tokens,
        max_num_seqs=options.max_num_seqs,
        gpu_memory_utilization=0.3,  # The rest is torch's.
        speculative_config=speculative_config,
    )


def open_model(options: argparse.Namespace) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length of text.
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    return model.to(options.device).requires_grad_(False)


class Transcripts:
    """Prompts and their replies, end to end, with the model's states at each token."""

    def __init__(self, replies: Sequence[nybble.Completion], model: Any, boundaries: list[int]) -> None:
        texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]
        self.lengths = torch.tensor([len(text) for text in texts])
        self.prompt_lengths = torch.tensor([len(reply.prompt_token_ids) for reply in replies])
        self._starts = self.lengths.cumsum(0) - self.lengths
        self.tokens = torch.tensor(list(itertools.chain.from_iterable(texts)), device=model.device)
        # The last of a token's states is the normed one that the model's own head reads.
        shape = (len(self.tokens), len(boundaries) + 1, model.config.hidden_size)
        self.states = torch.empty(shape, dtype=model.dtype, device=model.device)
        for batch in torch.split(self.lengths.argsort(), _TEXTS_A_PASS):
            indices = self.indices(batch)
            found = model.model(self.tokens[indices], output_hidden_states=True, use_cache=False)
            kept = [found.hidden_states[boundary] for boundary in boundaries] + [found.last_hidden_state]
            is_own = (torch.arange(indices.shape[1]) < self.lengths[batch, None]).to(model.device)
            self.states[indices[is_own]] = torch.stack(kept, 2)[is_own]

    def indices(self, batch: Tensor, extra: int = 0) -> Tensor:
        """[batch, rows + extra], into `tokens` and `states`. Past its end, a text has others' tokens."""
        rows = -(-int(self.lengths[batch].max()) // 32) * 32  # Few shapes mean few kernels to choose.
        indices = self._starts[batch, None] + torch.arange(rows + extra)
        return indices.clamp(max=len(self.tokens) - 1).to(self.tokens.device, non_blocking=True)

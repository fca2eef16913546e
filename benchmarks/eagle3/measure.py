"""Counts the tokens of a step on GSM8K's first 200 questions: in nybble, and in torch with the same head."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch

import nybble

from .head import Head
from .replies import HELD_OUT, Transcripts, make_parser, open_engine, open_model, read_conversations


def count_decoded(replies: Sequence[nybble.Completion]) -> int:
    """A reply's first token comes from reading the prompt."""
    return sum(len(reply.token_ids) - 1 for reply in replies)


@torch.no_grad()
def count_steps_in_torch(head: Head, model: Any, replies: Sequence[nybble.Completion], drafts: int) -> int:
    """A draft matters only if those before it were right, so the reply itself can stand in for them."""
    texts = Transcripts(replies, model, head.boundaries)
    steps = 0
    for batch in torch.split(texts.lengths.argsort(), 16):
        indices = texts.indices(batch, drafts + 1)
        rows = indices.shape[1] - drafts - 1
        tokens = texts.tokens[indices]
        every_draft = head(texts.states[indices[:, :rows], :-1], model.get_input_embeddings()(tokens[:, :-1]))
        is_right = [
            head.token_ids[logits.argmax(-1)] == tokens[:, place + 2 : place + 2 + rows]
            for place, logits in enumerate(every_draft)
        ]
        for text, accepted in zip(batch, torch.stack(is_right).cumprod(0).sum(0).tolist(), strict=True):
            row = int(texts.prompt_lengths[text]) - 1  # that of the token before the newest
            last_row = int(texts.lengths[text]) - 2
            while row < last_row:
                row += accepted[row] + 1
                steps += 1
    return steps


def run_engine(options: argparse.Namespace) -> tuple[list[nybble.Completion], int, float]:
    """The replies, and the steps and seconds that they took."""
    config = {
        "method": "eagle3",
        "model": str(options.head),
        "num_speculative_tokens": options.drafts,
        "adaptive": options.adaptive,
        "quantization": options.draft_quantization,
    }
    conversations = read_conversations(options.gsm8k)[: options.questions]
    with open_engine(options, config) as llm:
        start = time.perf_counter()
        replies = llm.chat(
            conversations, temperature=options.temperature, seed=0, max_tokens=options.max_tokens
        )
        seconds = time.perf_counter() - start
        accepted = sum(llm._generator.engine.statistics()["accepted_tokens"])
    return replies, count_decoded(replies) - accepted, seconds


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, max_num_seqs=16)  # The engine makes no drafts in a large batch.
    parser.add_argument("--questions", type=int, default=HELD_OUT)
    parser.add_argument("--temperature", type=float, default=0, help="above 0, torch has no figure")
    parser.add_argument("--adaptive", action="store_true", help="let nybble choose each draft's length")
    parser.add_argument("--draft-quantization", choices=["auto", "none"], default="auto")
    options = parser.parse_args(arguments)
    if not 1 <= options.questions <= HELD_OUT:
        parser.error(f"--questions must be from 1 to {HELD_OUT}: the head has seen the others")

    replies, steps, seconds = run_engine(options)
    tokens = count_decoded(replies)
    print(
        f"nybble: {tokens} tokens in {steps} steps and {seconds:.1f} s, {tokens / steps:.3f} a step",
        flush=True,
    )
    if options.temperature == 0:
        head = Head.load(options.head).to(options.device)
        expected = count_steps_in_torch(head, open_model(options), replies, options.drafts)
        print(
            f"torch: {tokens / expected:.3f} a step; nybble differs by {expected / steps - 1:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Trains an EAGLE-3 head on a model's own sampled replies to GSM8K's questions, all but the first 200."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import nybble

from .head import Head, make_config
from .replies import HELD_OUT, Transcripts, make_parser, open_engine, open_model, read_conversations

_PEAK_RATE = 2e-3
_WARM_UP = 0.03  # of the time
_LATER_DRAFT_WEIGHT = 0.8


def commonest_tokens(replies: Sequence[nybble.Completion], vocabulary: int, count: int) -> Tensor:
    tokens = torch.tensor(list(itertools.chain.from_iterable(reply.token_ids for reply in replies)))
    return tokens.bincount(minlength=vocabulary).topk(count).indices.sort().values


def loss_of(head: Head, model: Any, texts: Transcripts, batch: Tensor, drafts: int) -> Tensor:
    """The cross-entropy of each draft against the model's distribution, over the replies."""
    indices = texts.indices(batch, drafts)
    rows = indices.shape[1] - drafts
    states = texts.states[indices]
    logits = states[:, :, -1] @ model.lm_head.weight[head.token_ids].T
    expected = (logits.float() / getattr(model.config, "logits_scaling", 1)).softmax(-1)
    next_position = torch.arange(indices.shape[1]) + 1
    is_reply = (next_position >= texts.prompt_lengths[batch, None]) & (
        next_position < texts.lengths[batch, None]
    )
    weights = (is_reply / is_reply.sum()).to(states.device, non_blocking=True)

    losses = []
    embedded = model.get_input_embeddings()(texts.tokens[indices])
    for place, drafted in enumerate(head(states[:, :rows, :-1], embedded)):
        shifted = slice(place + 1, place + 1 + rows)
        errors = -(expected[:, shifted] * drafted.float().log_softmax(-1)).sum(-1)
        losses.append(_LATER_DRAFT_WEIGHT**place * (errors * weights[:, shifted]).sum())
    return torch.stack(losses).sum()


def train(
    head: Head,
    model: Any,
    texts: Transcripts,
    *,
    drafts: int,
    batch_size: int,
    seconds: float,
    exact_steps: int | None,
) -> None:
    """Without `exact_steps` the rate follows the clock, so a slower device still gets a settled head."""
    device = texts.tokens.device.type
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    # Texts of like length go together, to waste few rows.
    batches = torch.split(texts.lengths.argsort(), batch_size)
    steps, progress, start = 0, 0.0, time.monotonic()
    while progress < 1:
        rate = min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        optimizer.param_groups[0]["lr"] = _PEAK_RATE * rate
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(head, model, texts, batches[int(torch.randint(len(batches), ()))], drafts)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        if steps == 0:  # The first step mostly loads kernels.
            start = time.monotonic()
        steps += 1
        progress = steps / exact_steps if exact_steps else (time.monotonic() - start) / seconds
        if steps % 200 == 0 or progress >= 1:
            print(f"step {steps}, epoch {steps / len(batches):.1f}: loss {loss.item():.3f}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, max_num_seqs=512)
    parser.add_argument("--samples", type=int, default=3, help="replies to each question")
    parser.add_argument("--draft-vocabulary", type=int, default=3072)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=25, help="of training")
    parser.add_argument("--steps", type=int, help="in place of --seconds, for a head that repeats")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    conversations = read_conversations(options.gsm8k)[HELD_OUT:] * options.samples
    seeds: list[nybble.SamplingParams] = [{"seed": seed} for seed in range(len(conversations))]
    with open_engine(options) as llm:
        replies = llm.chat(conversations, seeds, temperature=0.8, max_tokens=options.max_tokens)
    print(f"{len(replies)} replies, {sum(len(reply.token_ids) for reply in replies)} tokens", flush=True)

    model = open_model(options)
    head = Head(make_config(model.config, options.draft_vocabulary)).to(options.device)
    token_ids = commonest_tokens(replies, model.config.vocab_size, options.draft_vocabulary)
    head.d2t.copy_(token_ids - torch.arange(len(token_ids)))
    texts = Transcripts(replies, model, head.boundaries)
    print(f"{sum(weight.numel() for weight in head.parameters())} weights to train", flush=True)
    train(
        head,
        model,
        texts,
        drafts=options.drafts,
        batch_size=options.batch_size,
        seconds=options.seconds,
        exact_steps=options.steps,
    )
    head.save(options.head)


if __name__ == "__main__":
    main()

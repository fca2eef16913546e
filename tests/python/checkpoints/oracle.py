"""transformers in float32, and how close to it nybble must come."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .families import TOKENS, as_in_transformers
from .threads import one_thread


@one_thread()
def build_oracle(config, weights):
    config = config.get("text_config", config)
    settings = copy.deepcopy(config)
    for key in ("quantization_config", "torch_dtype", "dtype"):
        settings.pop(key, None)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**settings),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    head = {"lm_head.weight": weights["model.embed_tokens.weight"]} if config["tie_word_embeddings"] else {}
    model.load_state_dict(head | as_in_transformers(config["model_type"], weights), strict=True)
    return model.eval()


@one_thread()
def run_oracle(model, cache=None, tokens=TOKENS):
    with torch.no_grad():
        output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=cache is not None)
    return output.logits[0].float().numpy()


def position_errors(actual, expected):
    """The relative L2 error of each position's logits."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def reply_errors(reply, logits):
    """The same for a reply, which shows only its likeliest logits. `logits` has a row for each token."""
    errors = []
    for row, token in zip(logits, reply.logprobs, strict=True):
        expected = torch.from_numpy(row).log_softmax(0).numpy()
        differences = [logprob - expected[top] for top, logprob in dict(token.top).items()]
        errors.append(np.sqrt(np.mean(np.square(differences)) / np.mean(np.square(row))))
    return errors


def decoding_errors(llm, oracle, prompts):
    """The errors of the steps that generate, for 20 tokens."""
    replies = llm.generate(prompts, max_tokens=20, logprobs=20, seed=1, ignore_eos=True)
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = run_oracle(oracle, tokens=prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
        errors += reply_errors(reply, logits)
    assert len(errors) == 20 * len(prompts)
    return errors


def is_within_tolerance(errors, share=1.0):
    """The tolerance of the fast back ends. A routing near-tie may flip one position in ten."""
    return np.median(errors) <= 0.04 * share and np.quantile(errors, 0.9) <= 0.08 * share


def assert_small(errors, device):
    summary = (
        f"median {np.median(errors):.2g}, 90% {np.quantile(errors, 0.9):.2g}, worst {np.max(errors):.2g}"
    )
    assert np.max(errors) <= 1e-4 if device == "reference" else is_within_tolerance(errors), summary


def assert_agrees(actual, expected, device):
    assert np.isfinite(actual).all()
    assert_small(position_errors(actual, expected), device)

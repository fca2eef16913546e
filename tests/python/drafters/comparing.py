"""The engine's draft logits beside an oracle's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from checkpoints import TOKENS, assert_agrees, load, position_errors
from checkpoints.threads import one_thread

DRAFTS = 3


class Oracle(NamedTuple):
    take_in: Callable  # tokens [n] → the state at each, [n, ...]
    run: Callable  # states [n, ...] and the tokens after them [n] → the last row's logits and next state
    token_ids: list | None = None  # the model's id for each logit


class Drafts(NamedTuple):
    """Logits, a row for each draft, by the kind of draft."""

    actual: dict
    expected: dict

    def errors(self):
        return position_errors(*(np.concatenate(list(rows.values())) for rows in self))

    def assert_agree(self, device):
        assert set(self.actual) == {"first", "later", "after a rejection", "after accepted drafts"}
        assert_agrees(*(np.concatenate(list(rows.values())) for rows in self), device)
        # A kind may be too few to fail the whole.
        for kind, rows in self.actual.items():
            errors = position_errors(np.stack(rows), np.stack(self.expected[kind]))
            assert np.quantile(errors, 0.5, method="lower") <= 0.04, f"{kind}: {errors}"


@one_thread()
@torch.no_grad()
def _replay(oracle, tokens, records, drafts):
    """Recomputes every row for every draft, so it has no cache to get wrong."""
    model_states = oracle.take_in(torch.tensor(tokens))
    known_before = None
    for record in records:
        known, place = record["position"] - record["place"], record["place"]
        if place == 0:
            states, following = model_states[: known - 1], tokens[1:known]
            accepted = known_before and known - known_before - 1
            kind = (
                "first" if accepted is None else "after accepted drafts" if accepted else "after a rejection"
            )
            known_before = known
        logits, state = oracle.run(states, torch.tensor(following))
        states, following = torch.cat([states, state[None]]), [*following, record["token"]]
        assert oracle.token_ids is None or record["token"] in oracle.token_ids
        drafts.actual.setdefault("later" if place else kind, []).append(np.asarray(record["logits"]))
        drafts.expected.setdefault("later" if place else kind, []).append(logits.numpy())


def record_drafts(folder, device, config, oracle, *, max_tokens=None, temperature=3, **options):
    """Two requests at once, one of them read in chunks. They are so hot that many drafts are accepted.

    On a GPU, rounding may swap an expert at a near-tie, so each kind of draft needs enough to outvote that.
    """
    prompts = [TOKENS[:3], TOKENS[3:22]]
    max_tokens = max_tokens or (40 if device == "cuda" else 9)
    config = {"num_speculative_tokens": DRAFTS, "adaptive": False, "quantization": "none"} | config
    llm = load(folder, device, speculative_config=config, **{"max_num_batched_tokens": 16} | options)
    engine = llm._generator.engine
    engine.record_drafts(True)
    seeds = [{"seed": seed} for seed in range(len(prompts))]
    replies = llm.generate(prompts, seeds, temperature=temperature, max_tokens=max_tokens, ignore_eos=True)
    records = engine.take_drafts()
    drafts = Drafts({}, {})
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        _replay(
            oracle, prompt + reply.token_ids, [record for record in records if record["seed"] == seed], drafts
        )
    return drafts

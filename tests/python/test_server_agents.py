"""An agent's long conversation through each API, with published templates. -rP shows the hit rates."""

import contextlib
import itertools

import pytest

from agent_clients import AGENTS, shared_tokens
from checkpoints import deepseek_v4
from checkpoints.families import make_config
from deepseek_text import write_block
from published_templates import MODELS as PUBLISHED
from published_templates import write_published
from reply_formats import ANALYSIS, FINAL, NEXT, SCHEMA, write_call
from scripted_server import scripted_server
from serving import serve
from text_files import write_json

TURNS = 20
INSTRUCTIONS = "You plan journeys. Look the weather up before you answer, and be brief. " * 8
FUNCTION = {"name": "weather", "description": "The forecast for a city", "parameters": SCHEMA}
# A model with each template's kinds of state, and how the template's model reasons and then answers.
MODELS = {
    "qwen3": ("qwen3_moe", "<think>\n{}\n</think>\n\n", ""),
    "qwen3.6": ("qwen3_5_moe", "{}\n</think>\n\n", ""),
    "gpt-oss": ("gpt_oss", f"{ANALYSIS}{{}}{NEXT}", FINAL),
    "deepseek-v4": ("deepseek_v4", "{}</think>", ""),
}
# The cache depends on the kinds of layer, and not on their width.
NARROW = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 1}
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 64}
NARROW_V4 = {
    "num_attention_heads": 1,
    "o_groups": 1,
    "index_n_heads": 1,
    "index_topk": 8,
    "num_experts_per_tok": 1,
}
V4_PAGE_TOKENS = 128


@pytest.fixture(scope="module", params=MODELS)
def servers(request, tmp_path_factory, shared_dir):
    """A scripted model writes the conversation. A tiny real one is sent the same requests, for its cache."""
    folder = write_published(tmp_path_factory.mktemp("model"), request.param, shared_dir)
    family = MODELS[request.param][0]
    config = (
        deepseek_v4.make_checkpoint(**NARROW_V4).config
        if family == "deepseek_v4"
        else make_config(family, **NARROW)
    )
    write_json(folder / "config.json", config | {"vocab_size": 288, "max_position_embeddings": 16384})
    with contextlib.ExitStack() as stack:
        real = stack.enter_context(
            serve(folder, "--device", "cpu", "--load-format", "dummy", OMP_NUM_THREADS="1")
        )
        yield request.param, stack.enter_context(scripted_server(folder)), real


def call_of(model, arguments):
    return write_block(arguments) if model == "deepseek-v4" else write_call(PUBLISHED[model][0], arguments)


def converse(agent, model):
    """Yields after each request. Every fifth reply is an answer, which a new question follows."""
    _, reasoning, answer = MODELS[model]
    agent.add_user("Question 0")
    for turn in range(TURNS):
        ending = f"{answer}Answer {turn}." if turn % 5 == 4 else call_of(model, {"days": turn})
        agent.server.say(reasoning.format(f"Thought {turn}.") + ending, sizes=[50])
        reply = agent.ask(100)
        yield
        text, calls = agent.keep(reply)
        if turn % 5 == 4:
            assert (text, calls) == (f"Answer {turn}.", [])
            agent.add_user(f"Question {turn + 1}")
        else:
            [(call_id, *call)] = calls
            assert call == ["weather", {"days": turn}]
            agent.add_result(call_id, f"Result {turn}: rain, then sun.")
        if turn % 3 == 1:
            agent.add_instruction(f"Reminder {turn}.")


@pytest.mark.parametrize("api", AGENTS)
def test_what_a_prompt_shares_with_the_last_is_cached(servers, api):
    model, scripted, real = servers
    agent, prompts, cached = AGENTS[api](scripted, INSTRUCTIONS, FUNCTION), [], []
    for _ in converse(agent, model):
        prompts.append(scripted.engine.prompts[-1])
        cached.append(agent.cached_tokens(real.json(agent.path, agent.body(1) | {"cache_salt": api})))
    shared = [shared_tokens(*pair) for pair in itertools.pairwise(prompts)]
    hits = list(map(min, cached[1:], shared))
    worst = min(hit / count for hit, count in zip(hits, shared, strict=True))
    print(f"{sum(hits)} of {sum(shared)} tokens: {sum(hits) / sum(shared):.1%}; the worst turn {worst:.1%}")
    if model == "deepseek-v4":
        assert hits == [count - count % V4_PAGE_TOKENS for count in shared]
    else:
        assert worst >= 0.95

    # Nor does a translation shorten what is shared: only a template drops reasoning, once a question is over.
    for turn, (prompt, count) in enumerate(zip(prompts, shared, strict=False)):
        assert count >= len(prompts[turn - turn % 5] if turn % 5 == 4 else prompt) - len("<think>\n"), turn
    text = scripted.last_prompt()
    for turn in range(1, TURNS - 2, 3):
        before = f"Question {turn + 1}" if turn % 5 == 4 else f"Result {turn}:"
        after = f"Answer {turn + 1}." if turn % 5 == 3 else f"Result {turn + 1}:"
        assert text.index(before) < text.index(f"Reminder {turn}.") < text.index(after)


def test_the_three_apis_make_one_prompt(servers):
    model, scripted, _ = servers
    prompts = []
    for kind in AGENTS.values():
        list(itertools.islice(converse(kind(scripted, INSTRUCTIONS, FUNCTION), model), 7))
        prompts.append(scripted.last_prompt().replace("developer", "system"))
    assert prompts[1:] == prompts[:1] * 2

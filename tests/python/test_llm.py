import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import nybble
from text_files import write_json

HELLO = [{"role": "user", "content": "Hello"}]
FIXED_LENGTH = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def llm(chat_model):
    return nybble.LLM(chat_model, device="cpu")


def test_the_public_names():
    names = {name for name in dir(nybble) if not name.startswith("_")}
    submodules = {"torch", "transformers"}  # they show once they are imported
    assert names - submodules == set(nybble.__all__) - {"__version__"}
    assert {"Completion", "Error", "LLM", "TokenLogprobs", "plan"} <= names
    methods = [name for name in dir(nybble.LLM) if not name.startswith("_")]
    assert methods == ["chat", "close", "generate", "logits", "stream", "stream_chat"]


def test_generating_from_a_folder_imports_neither_torch_nor_the_hub(chat_model):
    program = (
        "import sys, nybble; nybble.LLM(sys.argv[1]).generate('Hi', max_tokens=2);"
        "print({'torch', 'transformers', 'huggingface_hub', 'asyncio'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, chat_model], text=True) == "set()\n"


def test_greedy_output_follows_the_logits(chat_model, device):
    llm = nybble.LLM(chat_model, device=device, max_num_batched_tokens=1)
    result = llm.generate([5, 6, 7], temperature=0, **FIXED_LENGTH)
    logits = llm.logits([5, 6, 7, *result.token_ids[:-1]])
    assert (logits.dtype, len(logits)) == (np.float32, 14)
    assert logits[2:].argmax(axis=1).tolist() == result.token_ids
    assert (result.prompt_token_ids, result.finish_reason) == ([5, 6, 7], "length")


def test_one_prompt_gives_one_result_and_a_list_gives_a_list(chat_model):
    llm = nybble.LLM(chat_model, device="reference", max_num_seqs=2)
    prompts = ["Hello", [1, 2, 3], "A rather longer prompt", np.array([9])]
    alone = [llm.generate(prompt, **FIXED_LENGTH) for prompt in prompts]
    assert llm.generate(prompts, **FIXED_LENGTH) == alone
    assert llm.generate(alone[0].prompt_token_ids, **FIXED_LENGTH) == alone[0]
    assert llm.generate(np.array([[1, 2, 3]]), **FIXED_LENGTH) == [alone[1]]
    assert llm.generate(list(torch.tensor([1, 2, 3])), stop_token_ids=None, **FIXED_LENGTH) == alone[1]
    assert llm.generate([]) == []


def test_token_ids_need_no_tokenizer(chat_model):
    (chat_model / "tokenizer.json").unlink()
    llm = nybble.LLM(chat_model, device="cpu")
    result = llm.generate([1, 2], **FIXED_LENGTH)
    assert (result.text, len(result.token_ids), len(llm.logits([1, 2]))) == ("", 12, 2)
    with pytest.raises(nybble.Error, match=r"tokenizer\.json"):
        llm.generate("Hello")


def test_a_stream_adds_up_to_the_whole(llm):
    whole = llm.chat(HELLO, **FIXED_LENGTH)
    parts = list(llm.stream_chat(HELLO, **FIXED_LENGTH))
    assert "".join(part.text for part in parts) == whole.text != ""
    assert [part.token_ids for part in parts] == [[token] for token in whole.token_ids]
    assert [part.finish_reason for part in parts] == [None] * 11 + ["length"]


def test_chat_applies_the_template_and_its_variables(llm):
    result = llm.chat(HELLO, chat_template_kwargs={"opening": "So"}, max_tokens=1)
    plain = llm.generate("<|user|>Hello<|stop|><|assistant|>So", max_tokens=1)
    assert result.prompt_token_ids == plain.prompt_token_ids


def test_streams_and_threads_share_a_model(chat_model):
    llm = nybble.LLM(chat_model, device="reference")
    prompts = ["one", "two", "three", "four"]
    expected = llm.generate(prompts, **FIXED_LENGTH)
    interleaved = list(zip(*(llm.stream(prompt, **FIXED_LENGTH) for prompt in prompts), strict=True))
    assert [parts[2].token_ids[0] for parts in interleaved] == expected[2].token_ids
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **FIXED_LENGTH), prompts)) == expected


@pytest.mark.parametrize(
    "call",
    [
        "llm.generate([1], max_tokens=50)",
        "llm.logits([1] * 50)",
        "has_run.set(); llm.logits([1] * 50)",  # Python ends while numpy is first imported.
        "nybble.LLM(sys.argv[1], 'cpu')",
    ],
)
def test_python_exits_cleanly_while_daemon_threads_are_inside(chat_model, call):
    program = f"""
import sys, threading, time, nybble
llm = nybble.LLM(sys.argv[1], "cpu", max_num_batched_tokens=4)
has_run = threading.Event()
def work():
    while True:
        {call}
        has_run.set()
class SlowExit:  # Gives the threads time to come back for the GIL.
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
sys.modules["slow_exit"] = SlowExit()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
has_run.wait()
time.sleep(0.03)
"""
    result = subprocess.run([sys.executable, "-c", program, chat_model], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_dropped_streams_and_refused_batches_leave_no_request_behind(llm):
    llm.stream("never read", **FIXED_LENGTH)
    next(llm.stream("read once", **FIXED_LENGTH))
    with pytest.raises(nybble.Error):
        llm.generate([[1], [10**6]])
    llm.logits([1])  # The engine takes cancellations before it pauses for this.
    statistics = llm._generator.engine.statistics()
    assert statistics["running"] == statistics["waiting"] == statistics["kv_pages_in_use"] == 0


def test_log_probabilities_follow_the_logits(llm):
    prompt = [5, 9, 2, 7]
    completion = llm.generate(prompt, logprobs=3, prompt_logprobs=0, **FIXED_LENGTH)
    tokens = prompt + completion.token_ids
    expected = torch.from_numpy(llm.logits(tokens)).log_softmax(-1).numpy()
    reported = [entry.logprob for entry in completion.prompt_logprobs + completion.logprobs]
    assert reported == pytest.approx([expected[row, token] for row, token in enumerate(tokens[1:])], abs=0.1)
    assert [len(entry.top) for entry in completion.logprobs] == [3] * len(completion.token_ids)


def test_bias_penalties_and_min_p(llm):
    def generate(**sampling):
        return llm.generate([5], max_tokens=3, ignore_eos=True, **sampling).token_ids

    assert generate(logit_bias={7: 100}) == [7, 7, 7]
    assert sorted(generate(logit_bias=dict.fromkeys([5, 6, 7, 8], 100), repetition_penalty=100)) == [6, 7, 8]
    assert generate(temperature=2, min_p=1) == generate(temperature=0)


def test_seeds(chat_model, device):
    llm = nybble.LLM(chat_model, device=device)
    first, again, other = (
        llm.generate("Hi", temperature=2, seed=seed, **FIXED_LENGTH) for seed in (1, 1, 2**70)
    )
    assert first == again != other


def test_a_stop_token_ends_the_output_and_gives_no_text(llm):
    token = llm.generate("Hi", **FIXED_LENGTH).token_ids[0]
    result = llm.generate("Hi", stop_token_ids=[token])
    assert (result.text, result.token_ids, result.finish_reason) == ("", [token], "stop")


def test_the_checkpoints_end_tokens_stop_the_output(llm, chat_model):
    token = llm.generate("Hi", **FIXED_LENGTH).token_ids[0]
    write_json(chat_model / "generation_config.json", {"eos_token_id": [259, token]})
    assert nybble.LLM(chat_model, device="cpu").generate("Hi").token_ids == [token]


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        ({"temperature": 3}, {}, {"temperature": 0}),
        ({"do_sample": False, "top_p": 0.0}, {}, {"temperature": 0}),
        ({"do_sample": True, "top_k": None}, {}, {"temperature": 1}),
        ({"do_sample": True, "temperature": 3, "top_k": 9}, {}, {"temperature": 3, "top_k": 9}),
        ({"do_sample": True, "temperature": 3, "top_p": 0.5}, {}, {"temperature": 3, "top_p": 0.5}),
        ({"do_sample": True, "temperature": 3, "top_k": 2}, {"top_k": 0}, {"temperature": 3}),
        ({"do_sample": True}, {"temperature": 0}, {"temperature": 0}),
        ({}, {"top_k": 50}, {"temperature": 1, "top_k": 50}),
        ({"max_new_tokens": 3}, {"max_tokens": None}, {"max_tokens": 3}),
    ],
)
def test_generation_defaults(llm, chat_model, config, given, meant):
    (chat_model / "generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    result = nybble.LLM(chat_model, device="cpu").generate("Hi", seed=1, **FIXED_LENGTH | given)
    assert result == llm.generate("Hi", seed=1, **FIXED_LENGTH | meant)


def test_defaults_that_are_not_applied_warn_once(chat_model):
    write_json(
        chat_model / "generation_config.json", {"repetition_penalty": 1.1, "typical_p": 0.5, "num_beams": 1}
    )
    with pytest.warns(UserWarning, match="sets typical_p=0.5, which") as caught:
        nybble.LLM(chat_model, device="cpu").generate(["a", "b"], max_tokens=1)
    assert sum(issubclass(warning.category, UserWarning) for warning in caught) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate("x" * 100), "64"),
        (lambda llm: llm.generate("x" * 10**7), "10000000 characters"),
        (lambda llm: llm.generate("a\udcff"), "UTF-8"),
        (lambda llm: llm.generate(None), "prompts must be a list"),
        (lambda llm: llm.generate(b"bytes"), "prompts must be a list"),
        (lambda llm: llm.generate(HELLO), "must be a list, not dict"),
        (lambda llm: llm.generate([1.5]), "token id must be an integer"),
        (lambda llm: llm.generate([-1]), "-1"),
        (lambda llm: llm.logits([10**6]), "1000000"),
        (lambda llm: llm.logits([2**64]), "out of range"),
        (lambda llm: llm.logits("text"), "token_ids must be a list"),
        (lambda llm: llm.stream("a", max_tokens=0), "max_tokens"),
        (lambda llm: llm.generate("a", max_tokens="3"), "max_tokens"),
        (lambda llm: llm.generate("a", temperature=-1), "temperature"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature"),
        (lambda llm: llm.generate("a", temperature=10**400), "temperature"),
        (lambda llm: llm.generate("a", top_p=2), "top_p"),
        (lambda llm: llm.generate("a", stop_token_ids=[1] * 1025), "stop_token_ids may have at most 1024"),
        (lambda llm: llm.generate("a", max_new_tokens=2), "unknown option max_new_tokens"),
        (lambda llm: llm.chat("Hello"), "messages must be a list"),
        (lambda llm: llm.chat([]), "empty"),
        (lambda llm: llm.chat([{"role": "user"}]), r"messages\[0\] has no content"),
        (lambda llm: llm.chat(HELLO, chat_template_kwargs=[1]), "chat_template_kwargs"),
    ],
)
def test_a_bad_request_is_named_and_harms_nothing(chat_model, call, message):
    llm = nybble.LLM(chat_model, device="cpu", max_model_len=64)
    with pytest.raises(nybble.Error, match=message):
        call(llm)
    assert len(llm.generate("a", **FIXED_LENGTH).token_ids) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"device": 0}, "device must be a string"),
        ({"quantize": "int3"}, "int3"),
        ({"kv_cache_dtype": "int3"}, "int3"),
        ({"load_format": "gguf"}, "gguf"),
        ({"max_model_len": 10**9}, "max_model_len"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"gpu_memory_utilization": 1e-9}, "memory"),
        ({"kernels": {"linear": "nonesuch"}}, "nonesuch"),
        ({"kernels": ["linear"]}, "kernels must be a dict"),
        ({"revision": "main"}, "revision"),
        ({"model": None}, "model must be a string"),
        ({"model": "gpt-oss-20b"}, "dummy"),
    ],
)
def test_a_bad_option_is_named(chat_model, options, message):
    with pytest.raises(nybble.Error, match=message):
        nybble.LLM(**{"model": chat_model, "device": "cpu", **options})

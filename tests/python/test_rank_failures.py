"""However a rank ends, requests fail with the cause, and no process stays behind."""

import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import nybble
from checkpoints import TOKENS, make_checkpoint
from command_line import TIMEOUT_SECONDS
from nybble._options import EngineOptions
from nybble._ranks import leader
from ranks import followers_of, load_ranks, share_a_lone_gpu  # noqa: F401
from serving import COMPLETIONS, is_running, serve, wait_until


@pytest.fixture(autouse=True)
def without_earlier_followers():
    gc.collect()
    wait_until(lambda: not followers_of())


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (signal.SIGKILL, r"rank 1 has died \(Killed\)|NCCL could not reach"),
        (signal.SIGSTOP, "rank 1 has stopped answering"),
    ],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_fails_the_open_requests(pristine_chat_model, device, monkeypatch, ending, cause):
    monkeypatch.setattr(leader, "SILENT_SECONDS", 4)
    ranks = 2 if device == "cuda" else 4
    llm = load_ranks(pristine_chat_model, device, ranks, enable_expert_parallel=True, max_num_seqs=4)
    followers, engine = followers_of(), llm._generator.engine
    assert len(followers) == ranks - 1
    engine.warm_up()  # NCCL's abort waits for the graphs.

    def end_one_under_load():
        wait_until(lambda: engine.statistics()["output_tokens"] > 10)
        os.kill(followers[0], ending)

    threading.Thread(target=end_one_under_load).start()
    with pytest.raises(nybble.Error, match=cause):
        llm.generate([TOKENS[:20]] * 5000, max_tokens=3)  # Prompts run eagerly, and their replies in graphs.
    wait_until(lambda: not any(map(is_running, followers)))
    with pytest.raises(nybble.Error, match=cause):
        llm.generate(TOKENS[:5])
    llm.close()


def test_an_idle_server_reports_a_lost_rank(pristine_chat_model):
    with serve(pristine_chat_model, "--device", "cpu", "-tp", 2, "-ep") as server:
        [follower] = followers_of(server.process.pid)
        os.kill(follower, signal.SIGTERM)  # as systemd does to a whole service
        assert server.json(COMPLETIONS, {"prompt": "Hi", "max_tokens": 3})["usage"]["completion_tokens"] > 0
        assert server.request("/health").status == 200
        os.kill(follower, signal.SIGKILL)
        wait_until(lambda: server.request("/health").status == 503)
        assert "rank 1 has died" in server.request(COMPLETIONS, {"prompt": "Hi"}).error()["message"]


def test_a_busy_server_reports_a_stopped_rank(pristine_chat_model):
    with serve(pristine_chat_model, "--device", "cpu", "-tp", 2, "-ep") as server:
        [follower] = followers_of(server.process.pid)
        os.kill(follower, signal.SIGSTOP)
        # It is taken, since nothing is known yet, and then waits for the rank.
        reply = server.request(COMPLETIONS, {"prompt": "Hi"})
        assert "rank 1 has stopped answering" in reply.error()["message"]
        assert server.request("/health").status == 503
        wait_until(lambda: not is_running(follower))


# It has no __main__ guard.
PROGRAM = """
import sys, nybble
llm = nybble.LLM(sys.argv[1], "cpu", tensor_parallel_size=4, enable_expert_parallel=True)
for _ in range(int(sys.argv[2])):
    llm.generate([[3, 4]] * 8, max_tokens=20)
    print("under load", flush=True)
input()
"""


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "exits"])
def test_followers_end_with_their_leader(pristine_chat_model, is_killed):
    command = [sys.executable, "-c", PROGRAM, pristine_chat_model, "1000" if is_killed else "1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "under load\n"
        followers = followers_of(process.pid)
        assert len(followers) == 3
        if is_killed:
            os.kill(followers[1], signal.SIGSTOP)
            process.kill()
        _, errors = process.communicate("\n", timeout=TIMEOUT_SECONDS)
    assert (process.returncode, errors) == (-signal.SIGKILL if is_killed else 0, "")
    wait_until(lambda: not any(map(is_running, followers)))


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_followers_end_with_the_llm_and_not_with_its_thread(pristine_chat_model, is_closed):
    loaded = []
    thread = threading.Thread(target=lambda: loaded.append(load_ranks(pristine_chat_model, "cpu", 2)))
    thread.start()
    thread.join()
    assert len(loaded[0].generate(TOKENS[:5], max_tokens=3, ignore_eos=True).token_ids) == 3
    [follower] = followers_of()
    loaded[0].close() if is_closed else loaded.clear()
    wait_until(lambda: not os.path.exists(f"/proc/{follower}"))


def test_a_fault_in_another_ranks_share_is_named(tmp_path):
    def spoil_the_last_token(name, weight):
        if name == "lm_head.weight":
            weight[-1] = float("nan")
        return weight

    folder = make_checkpoint("qwen3", edit=spoil_the_last_token).write(tmp_path)
    with pytest.raises(nybble.Error, match=r"rank 1 failed: lm_head\.weight holds NaN"):
        load_ranks(folder, "cpu", 2)
    assert not followers_of()


def test_an_interrupted_start_does_not_wait_for_the_others_to_load(tmp_path, monkeypatch):
    (tmp_path / "slow_model.py").write_text("import time\ndef open_model(rank): time.sleep(30)")
    monkeypatch.syspath_prepend(tmp_path)
    open_model = importlib.import_module("slow_model").open_model
    started_at = time.monotonic()
    with pytest.raises(KeyboardInterrupt), leader.leading(open_model, EngineOptions(device="cpu"), 2):
        raise KeyboardInterrupt
    assert time.monotonic() - started_at < 20
    assert not followers_of()

"""What has been closed leaves no thread or process behind, and needs no garbage collection for that."""

import asyncio
import threading

import pytest
from typer.testing import CliRunner

import nybble
from batch_files import request, write_lines
from both_ways import HELLO
from nybble._cli import _app
from scripted_server import scripted_server
from serving import CHAT, COMPLETIONS, children, wait_until

YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}


@pytest.fixture
def started(without_gc):
    """Gives the threads and the child processes that have come since the test began, and are still there."""
    threads, processes = set(threading.enumerate()), set(children())
    return lambda: (set(threading.enumerate()) - threads, set(children()) - processes)


def test_a_closed_llm(pristine_chat_model, started):
    with nybble.LLM(pristine_chat_model, device="cpu") as llm:
        llm.chat(HELLO, **YES_OR_NO)
        list(llm.stream_chat(HELLO, max_tokens=2))
        assert any(started())
    assert not any(started())


def test_a_closed_async_llm(pristine_chat_model, started):
    async def work():
        async with nybble.AsyncLLM(pristine_chat_model, device="cpu") as llm:
            await asyncio.gather(*(llm.chat(HELLO, max_tokens=2) for _ in range(4)))
            assert all(started())
        return llm

    _llm = asyncio.run(work())
    assert not any(started())


def test_a_stopped_server(tokenizer_folder, started):
    with scripted_server(tokenizer_folder) as server:
        server.json(CHAT, {"messages": HELLO})
        server.json(COMPLETIONS, {"prompt": "a" * 6000})
        assert all(started())
    wait_until(lambda: not any(started()))


def test_a_finished_batch(pristine_chat_model, tmp_path, started):
    source = write_lines(tmp_path / "in", [request("free"), request("constrained", **YES_OR_NO)])
    arguments = ["--model", pristine_chat_model, "--device", "cpu", "-i", source, "-o", tmp_path / "out"]
    result = CliRunner().invoke(_app, ["run-batch", *map(str, arguments)], catch_exceptions=False)
    assert "0 of them an error" in result.stderr
    wait_until(lambda: not started()[0])

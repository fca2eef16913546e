import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import nybble
from command_line import COMMAND, TIMEOUT_SECONDS, refusal, succeed
from nybble._terminal import printable
from text_files import write_byte_tokenizer, write_json

SHORT = ("--device", "cpu", "--max-tokens", 8)


def shown(text):
    return printable(text).removesuffix("\n") + "\n"


def reply(folder, *turns, system=None, **sampling):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
    return nybble.LLM(folder, device="cpu").chat(messages, max_tokens=8, **sampling).text


def heed_ctrl_c():
    """A shell has its background jobs ignore SIGINT, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def running(*arguments, stdin=subprocess.PIPE):
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, marker):
    seen = b""
    while marker not in seen:
        assert select.select([stream], [], [], TIMEOUT_SECONDS)[0], seen
        piece = os.read(stream.fileno(), 4096)
        assert piece, seen
        seen += piece
    return seen


def test_version():
    assert succeed("--version").stdout == f"nybble {nybble.__version__}\n"


@pytest.mark.parametrize(
    "command", ["run", "plan", "bench moe", "bench mhc", "bench quantize", "bench decode"]
)
def test_help(command):
    assert f"Usage: nybble {command}" in succeed(*command.split(), "--help").stdout


def test_a_command_starts_without_the_slow_imports_of_others():
    slow = {"aiohttp", "asyncio", "huggingface_hub", "msgspec", "numpy", "rich", "torch", "uvloop"}
    program = "import sys, nybble._cli; print(*sys.modules)"
    assert slow & set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) == set()


def test_the_reply_goes_to_stdout_and_its_speed_to_stderr(chat_model):
    sampling = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    result = succeed("run", chat_model, "-p", "[/b] é", "--system", "Be brief", *SHORT, *flags)
    assert result.stdout == shown(reply(chat_model, "[/b] é", system="Be brief", **sampling))
    assert "tokens/s" in result.stderr


def test_a_chat_remembers_its_turns(chat_model):
    first = reply(chat_model, "one")
    result = succeed("run", chat_model, *SHORT, stdin=b"\xef\xbb\xbfone\r\n\ntwo")
    assert result.stdout == shown(first) + shown(reply(chat_model, "one", first, "two"))
    lengths = [int(count) for count in re.findall(r"Read (\d+) tokens", result.stderr)]
    assert lengths == [6, 6 + len(first.encode()) + 1 + 6]


def test_a_long_chat_forgets_its_oldest_turns(chat_model):
    result = succeed("run", chat_model, *SHORT, "--max-model-len", 64, stdin=b"another message\n" * 5)
    assert result.stderr.count("Read ") == 5
    assert "oldest turn" in result.stderr


def test_a_dash_reads_one_prompt_from_stdin(chat_model):
    result = succeed("run", chat_model, "-p", "-", *SHORT, stdin=b"one\ntwo\n")
    assert result.stdout == shown(reply(chat_model, "one\ntwo\n"))


def test_a_model_without_a_template_completes_text(chat_model):
    write_byte_tokenizer(chat_model)
    expected = nybble.LLM(chat_model, device="cpu").generate("Once", max_tokens=8).text
    result = succeed("run", chat_model, "-p", "Once", *SHORT)
    assert result.stdout == shown(expected)
    assert "no chat template" in result.stderr
    assert "chat template" in refusal("run", chat_model, "-p", "Once", "--system", "Be brief")


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("chat_template.jinja", "", "empty prompt"),
        ("chat_template.jinja", None, "cannot read"),
        ("tokenizer_config.json", None, "cannot read"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("generation_config.json", '{"do_sample": true, "top_p": 1.5}', "top_p"),
        ("generation_config.json", '{"do_sample": "false"}', "do_sample"),
        ("generation_config.json", '{"max_new_tokens": -1}', "max_new_tokens"),
    ],
)
def test_a_bad_text_file_is_named_before_loading(chat_model, name, text, complaint):
    path = chat_model / name
    path.unlink(missing_ok=True)
    if text is None:
        path.symlink_to(chat_model / "gone")
    else:
        path.write_text(text)
    message = refusal("run", chat_model, "-p", "Hi", *SHORT)
    assert name in message
    assert complaint in message
    assert "Loaded" not in message


def test_generated_weights_without_a_tokenizer_print_token_ids(chat_model):
    (chat_model / "tokenizer.json").unlink()
    assert "tokenizer.json" in refusal("run", chat_model, "-p", "Hi")
    result = succeed("run", chat_model, "-p", "Hi", "--load-format", "dummy", "--quantize", "mxfp4", *SHORT)
    assert re.fullmatch(r"(\d+ ){1,8}\n", result.stdout)


def test_model_output_cannot_drive_the_terminal(chat_model):
    path = chat_model / "tokenizer.json"
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    tokenizer["decoder"] = {"type": "Replace", "pattern": {"Regex": ".+"}, "content": "\x1b[2J[/b]\x9b:x:"}
    write_json(path, tokenizer)
    assert succeed("run", chat_model, "-p", "Hi", *SHORT).stdout.startswith(r"\x1b[2J[/b]\x9b:x:")


def test_output_survives_an_ascii_locale(chat_model):
    arguments = ("run", chat_model, "-p", "Hi", "--temperature", 9, "--seed", 1, "--max-tokens", 50)
    assert "?" in succeed(*arguments, PYTHONIOENCODING="ascii").stdout


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "no prompt"),
        ([], b"\xff\n", "UTF-8"),
        (["-p", ""], b"", "empty"),
        (["-p", "\udcff"], b"", "UTF-8"),
        (["-p", "-"], b"y" * (17 << 20), "16 MiB"),
        (["-p", "Hi", "--top-p", "2"], b"", "--top-p"),
        (["-p", "Hi", "--max-tokens", "9" * 30], b"", "max_tokens"),
        (["-p", "Hi", "--quantize", "[/b]\x1b"], b"", r"[/b]\x1b"),
        (["-p", "Hi", "--kernel", "linear"], b"", "OP=NAME"),
        (["-p", "Hi", "--kernel", "linear=nonesuch"], b"", "nonesuch"),
        (["-p", "Hi", "--chat-template-kwargs", "{"], b"", "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_in_run(chat_model, arguments, stdin, message):
    assert message in refusal("run", chat_model, *arguments, stdin=stdin)


def test_a_long_prompt_is_refused_before_the_weights_load(chat_model):
    message = refusal("run", chat_model, "-p", "x" * 100, "--max-model-len", 64)
    assert "103 tokens" in message
    assert "Loaded" not in message


@pytest.mark.parametrize("flag", ["top-p=0", "temperature=inf", f"top-k={2**40}"])
def test_bad_sampling_is_refused_before_the_model_is_opened(tmp_path, flag):
    name = flag.partition("=")[0].replace("-", "_")
    assert refusal("run", tmp_path, "-p", "Hi", f"--{flag}").startswith(f"error: {name} ")


def test_a_closed_pipe_ends_quietly(chat_model):
    with running("run", chat_model, *SHORT) as process:
        process.stdout.close()
        process.stdin.write(b"Hi\n")
        process.stdin.close()
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert re.fullmatch(r"Loaded .*\n", process.stderr.read().decode())


def test_ctrl_c_ends_quietly(chat_model):
    with running("run", chat_model, *SHORT) as process:
        read_until(process.stderr, b"Loaded")
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 130
        assert process.stderr.read().strip() == b""


def test_a_chat_at_a_terminal_outlives_a_mistake(chat_model):
    keyboard, terminal = pty.openpty()
    with running("run", chat_model, *SHORT, "--max-model-len", 64, stdin=terminal) as process:
        os.write(keyboard, b"x" * 100 + b"\nHi\n\x04")
        output, messages = process.communicate(timeout=TIMEOUT_SECONDS)
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, output.decode()) == (0, shown(reply(chat_model, "Hi")))
    assert b"error: the prompt has 103 tokens" in messages

import contextlib
import functools
import gc
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from checkpoints import make_byte_checkpoint
from nybble import _core
from nybble._text.codec import TextCodec
from published_templates import write_published
from reply_formats import write_format
from scripted_server import scripted_server
from serving import serve
from text_files import TEMPLATE, TOOLS_TEMPLATE, write_byte_tokenizer, write_json

settings.register_profile(
    "nybble", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("nybble")
# Hypothesis also draws the constants of the project's modules that have been imported, so its examples would
# depend on the tests that ran earlier. It has no setting for that.
providers.is_local_module_file = lambda path: False

# torch's threads spin until all have finished, so each worker keeps to its share of the cores, and so do
# the programs that it starts. nybble's threads cope with a busy machine, and stay under test.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    threads = max(1, len(os.sched_getaffinity(0)) // int(workers))
    torch.set_num_threads(threads)
    os.environ["MKL_NUM_THREADS"] = str(threads)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_graphs():
    """torch limits how often it compiles a function, and would count across files."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


def _skip_unless_available(device):
    if reason := _core.why_unavailable(device):
        pytest.skip(f"{device} is not available: {reason}")
    return device


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    return _skip_unless_available(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def fast_device(request):
    """For work too large for the reference back end, or that is compared with it."""
    return _skip_unless_available(request.param)


@pytest.fixture(scope="session")
def pristine_chat_model(tmp_path_factory):
    folder = make_byte_checkpoint("qwen3_moe").write(tmp_path_factory.mktemp("model"))
    return write_byte_tokenizer(folder, chat_template=TEMPLATE)


@pytest.fixture
def chat_model(pristine_chat_model, tmp_path):
    """A tiny random MoE with a tokenizer and a chat template, in a folder that the test may change."""
    return shutil.copytree(pristine_chat_model, tmp_path / "model")


@pytest.fixture(scope="session")
def shared_dir():
    folder = os.environ.get("NYBBLE_SHARED_DIR")
    if not folder or not Path(folder).is_dir():
        pytest.skip("NYBBLE_SHARED_DIR does not name a folder of published configs")
    return Path(folder)


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def _module_server(tokenizer_folder):
    with scripted_server(tokenizer_folder) as server:
        yield server


@pytest.fixture
def server(_module_server):
    """Over a scripted engine, which says "Yes" until told otherwise."""
    _module_server.say("Yes")
    yield _module_server
    _module_server.wait_for_open(0)


@pytest.fixture(scope="session")
def published_folder(tmp_path_factory, shared_dir):
    """Gives the text files of one of `published_templates.MODELS`."""
    return functools.cache(lambda model: write_published(tmp_path_factory.mktemp("text"), model, shared_dir))


@pytest.fixture(scope="session")
def codec_of(published_folder):
    return functools.cache(lambda model: TextCodec(published_folder(model), 100_000))


@pytest.fixture(scope="module")
def noisy_server(pristine_chat_model, tmp_path_factory):
    """The real engine, with random weights and Hermes's tags. It thinks only when asked to."""
    folder = shutil.copytree(pristine_chat_model, tmp_path_factory.mktemp("noisy") / "model")
    write_format(folder, "hermes", TOOLS_TEMPLATE)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"max_position_embeddings": 2048})
    flags = ["--served-model-name", "noisy", "--default-chat-template-kwargs", '{"enable_thinking": false}']
    with serve(folder, "--device", "cpu", "--seed", 0, *flags, OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture(scope="module")
def server_of(published_folder):
    """Gives a scripted server for one of those models, with any `--default-chat-template-kwargs`."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda model, variables=None: stack.enter_context(
                scripted_server(published_folder(model), variables=variables)
            )
        )

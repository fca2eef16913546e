"""vLLM's flags that nybble has no option for: what of each agrees with nybble, and what to do otherwise."""

import re
from dataclasses import dataclass
from typing import Any

from nybble._checkpoint import Configs, is_built_in
from nybble._files import read_optional_json
from nybble._text.codec import TextCodec
from nybble._text.formats.deepseek import Dsml
from nybble._text.formats.granite import Granite
from nybble._text.formats.harmony import Harmony
from nybble._text.formats.hermes import Hermes
from nybble._text.formats.llama import Llama
from nybble._text.formats.qwen_coder import QwenCoder
from nybble._text.formats.tagged import TaggedReplies

# Other spellings of a flag.
ALIASES = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    "--uvicorn-log-level": "--log-level",
}

# Switches that are always one way in nybble: the way, and why the other is refused.
_ALWAYS = "nybble always does this: leave the flag out"
_ANY_WAY = None
SWITCHES: dict[str, tuple[bool, str] | None] = {
    "--async-scheduling": (True, _ALWAYS),
    "--enable-chunked-prefill": (True, "raise --max-num-batched-tokens to read prompts in larger chunks"),
    "--enable-log-requests": (False, "prompts are never logged, and each request gets a line without it"),
    "--enable-lora": (False, "merge the adapter into the checkpoint"),
    "--allow-credentials": (False, "a page sends its key in Authorization: see --allowed-origins"),
    "--disable-custom-all-reduce": _ANY_WAY,
    "--disable-log-requests": _ANY_WAY,  # It keeps prompts out of vLLM's log.
    "--enable-auto-tool-choice": _ANY_WAY,
    "--enable-prompt-tokens-details": _ANY_WAY,
    "--enable-reasoning": _ANY_WAY,
    "--enable-request-id-headers": _ANY_WAY,
    "--language-model-only": _ANY_WAY,
    "--trust-remote-code": _ANY_WAY,  # No code of a checkpoint is ever run.
}


@dataclass(frozen=True)
class Valued:
    """A flag with a value. `agrees` is a pattern for the values that say what nybble does anyway."""

    otherwise: str
    agrees: str = "(?!)"

    def allows(self, value: str) -> bool:
        return bool(re.fullmatch(self.agrees, value))


_GRAPHS = Valued("kernels are compiled ahead of time and graphs chosen for you: see --enforce-eager")
_CONFIG = Valued("edit config.json in a copy of the checkpoint")
_SAMPLING = "sampling defaults come from the checkpoint's generation_config.json, or from each request"
_TEXT_ONLY = "nybble serves text alone"
_PROXY = Valued("put a proxy before the server for this")
VALUED = {
    "--dtype": Valued("a GPU computes in bfloat16: use auto, and see --activations", "auto|bfloat16"),
    "--pipeline-parallel-size": Valued("use --tensor-parallel-size", "1"),
    "--data-parallel-size": Valued("start a server for each replica, behind a router", "1"),
    "--distributed-executor-backend": Valued("nybble starts its own ranks, on one machine", "mp|uni"),
    "--api-server-count": Valued("one process serves all clients", "1"),
    "--block-size": Valued("a page of the KV cache has 16 tokens", "16"),
    "--swap-space": Valued("a preempted request is computed again, and never swapped", "0"),
    "--cpu-offload-gb": Valued(
        "weights stay on the GPUs: see --quantize, --tensor-parallel-size and `nybble plan`", "0"
    ),
    "--kv-cache-memory-bytes": Valued("use --num-gpu-blocks-override or --gpu-memory-utilization"),
    "--moe-backend": Valued("use --kernel moe=NAME", "auto"),
    "--linear-backend": Valued("use --kernel linear=NAME", "auto"),
    "--attention-backend": Valued("use --kernel attention=NAME", "auto"),
    "--compilation-config": _GRAPHS,
    "--optimization-level": _GRAPHS,
    "--max-cudagraph-capture-size": _GRAPHS,
    "--hf-overrides": _CONFIG,
    "--rope-scaling": _CONFIG,
    "--generation-config": Valued(_SAMPLING, "auto"),
    "--override-generation-config": Valued(_SAMPLING),
    "--tokenizer-mode": Valued("nybble reads tokenizer.json: see --tokenizer", "auto|hf|deepseek_v4"),
    "--chat-template-content-format": Valued("it follows from the chat template", "auto"),
    "--structured-outputs-config": Valued("constraints always use llguidance, with each request's settings"),
    "--stream-interval": Valued("each token is sent as soon as its reader can take it", "1"),
    "--max-logprobs": Valued("a request may ask for up to 20", "20"),
    "--download-dir": Valued("set HF_HUB_CACHE"),
    "--hf-token": Valued("set HF_TOKEN"),
    "--limit-mm-per-prompt": Valued(_TEXT_ONLY, r"[^1-9]*"),
    "--mm-processor-cache-gb": Valued(_TEXT_ONLY, "0"),
    "--ssl-ca-certs": _PROXY,
    "--ssl-cert-reqs": Valued(_PROXY.otherwise, "0"),
    "--root-path": _PROXY,
}

# vLLM's parsers, by the formats that read what they do. Hermes and QwenCoder read each other's calls.
_PARSERS: dict[str, dict[str, tuple[type, ...]]] = {
    "--reasoning-parser": {
        "deepseek_r1": (TaggedReplies,),
        "deepseek_v4": (Dsml,),
        "qwen3": (TaggedReplies,),
        "openai_gptoss": (Harmony,),
    },
    "--tool-call-parser": {
        "hermes": (Hermes, QwenCoder),
        "qwen3_coder": (Hermes, QwenCoder),
        "qwen3_xml": (Hermes, QwenCoder),
        "openai": (Harmony,),
        "granite": (Granite,),
        "llama3_json": (Llama,),
        "deepseek_v4": (Dsml,),
    },
}
_DIALECTS = ("modelopt", "compressed-tensors", "mxfp4", "fp8")
_DETECTED = "leave it out, since a checkpoint's own format is detected; --quantize quantises a plain one"
# These depend on the model.
FOR_THE_MODEL = ("--quantization", *_PARSERS)


def why_never(flag: str, value: str) -> str | None:
    """For a flag of `FOR_THE_MODEL`, the refusal that holds whatever the model."""
    if flag in _PARSERS:
        known = _PARSERS[flag]
        return None if value in known else f"leave it out: nybble detects the formats of {', '.join(known)}"
    return None if _dialect(value) in _DIALECTS else f"nybble reads {', '.join(_DIALECTS)}: {_DETECTED}"


def why_not_parser(flag: str, value: str, codec: TextCodec) -> str | None:
    """A server without a chat template has no replies to parse."""
    if flag not in _PARSERS or not codec.has_chat_template or isinstance(codec.format, _PARSERS[flag][value]):
        return None
    fitting = [name for name, formats in _PARSERS[flag].items() if isinstance(codec.format, formats)]
    if not fitting:
        return "this model's chat template has no tool calls that nybble can read: see --chat-template"
    return f"this model's replies are read as by {' or '.join(fitting)}: name that, or leave it out"


def quantizes_to_fp8(value: str, configs: Configs) -> bool:
    """What vLLM does when it is asked for fp8 of a plain checkpoint."""
    return value == "fp8" and not _dialect_of(configs)


def why_not_quantization(value: str, configs: Configs) -> str | None:
    if (own := _dialect_of(configs)) == _dialect(value):
        return None
    return f"this checkpoint is {f'in the dialect {own}' if own else 'not quantised'}: {_DETECTED}"


def _dialect(method: str) -> str:
    return "modelopt" if method.startswith("modelopt") else method.removeprefix("gpt_oss_").replace("_", "-")


def _dialect_of(configs: Configs) -> str:
    """Empty for a plain checkpoint. The engine has already checked the configs."""
    if is_built_in(configs.name):  # It has no files. All but OpenAI's follow NVIDIA's checkpoints.
        return "mxfp4" if configs.name.startswith("gpt-oss") else "modelopt"
    folder = configs.folder
    config = read_optional_json(folder / "config.json")
    scheme: dict[str, Any] = (
        config.get("quantization_config")
        or config.get("compression_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or {}
    )
    is_modelopt = "quant_algo" in scheme or (folder / "hf_quant_config.json").exists()
    return _dialect(scheme.get("quant_method") or ("modelopt" if is_modelopt else ""))

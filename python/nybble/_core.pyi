"""
The C++ core: token ids in, token ids out. Private to the nybble package.

Slow calls release the GIL and stop at Ctrl-C. A `progress` is called with (done, total).
Layers and operations work on memory that the caller owns and keeps alive. Addresses are trusted.
"""

from collections.abc import Callable, Mapping, Sequence
import enum
import os
from typing import Annotated, Literal

import numpy
from numpy.typing import NDArray

import nybble._reports


# Generated from the bindings: see python/bindings/stub_patterns.txt.

class Error(Exception):
    """Every error that nybble raises. The message names the cause."""

class SpeculationOptions:
    def __init__(self, *, num_speculative_tokens: int, prompt_lookup_min: int | None = None, prompt_lookup_max: int | None = None, method: str = 'ngram', model: str | os.PathLike[str] | None = None, exact: bool = False, adaptive: bool = True) -> None: ...

class EngineOptions:
    def __init__(self, **options: object) -> None:
        """
        The table's engine options. None takes the default. `Engine` and `plan` check the values.
        """

def option_table() -> list[nybble._reports.Option]: ...

def built_in_models() -> list[str]:
    """
    Names that `Model` accepts in place of a folder when `generate_weights` is true.
    """

class Model:
    """
    A checkpoint whose names and shapes are checked. No weights have been read yet.
    """

    def __init__(self, location: str | os.PathLike[str], *, generate_weights: bool = False, rank: int = 0, **options: object) -> None:
        """`options` are the table's model options. It is of one rank's share."""

    @property
    def ranks(self) -> int: ...

    @property
    def architecture(self) -> str: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def end_tokens(self) -> list[int]:
        """From config.json and generation_config.json."""

    @property
    def checkpoint_bytes(self) -> int: ...

    @property
    def warnings(self) -> list[str]: ...

MOST_TOP_LOGPROBS: int = 20

MOST_BIASES: int = 1024

MOST_STOP_TOKENS: int = 1024

class TokenBans:
    """Tokens that may not be drawn. Ids need not be in the vocabulary."""

    def __init__(self, *, words: Sequence[Sequence[int]], first_tokens: Sequence[int], repeated_ngram: int) -> None:
        """
        No word may be completed, none of `first_tokens` may begin the output, and no run of
        `repeated_ngram` tokens may occur twice, unless that is 0.
        """

class GrammarVocabulary:
    """python/bindings/llguidance.h describes it."""

    def __init__(self, library: str, tokens: Sequence[bytes]) -> None: ...

class Grammar:
    """A compiled constraint, which any number of requests may share."""

    def __init__(self, vocabulary: GrammarVocabulary, definition: str, row_items: int, sequence_bytes: int) -> None: ...

    @property
    def sequence_bytes(self) -> int:
        """An estimate of the memory that it takes in each sequence."""

    def allows(self, tokens: Sequence[int]) -> tuple[int, bool]:
        """
        How many of the tokens may begin an output, and whether they all make a complete one.
        """

class SamplingParameters:
    def __init__(self, *, max_tokens: int | None = None, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0, repetition_penalty: float = 1.0, presence_penalty: float = 0.0, frequency_penalty: float = 0.0, logit_bias: Sequence[tuple[int, float]] = (), seed: int | None = None, stop_token_ids: Sequence[int] = (), end_tokens: Sequence[int] = (), ignore_eos: bool = False, min_tokens: int = 0, min_length: int = 0, bans: TokenBans = ..., grammar: Grammar | None = None, logprobs: int | None = None, prompt_logprobs: int | None = None) -> None:
        """
        Raises an `Error` that starts with the name of a setting that is wrong for any model.

        nybble/scheduling/request.h describes the settings. `seed` is taken modulo 2**64.
        """

class RequestOutput:
    """All that one request has produced since its last output was taken."""

    @property
    def request(self) -> int: ...

    @property
    def tokens(self) -> list[int]:
        """Empty only with 'error'. With 'stop', the last is the stop token."""

    @property
    def logprobs(self) -> list[tuple[float, list[tuple[int, float]]]]:
        """
        If asked for: each token's log-probability, and the likeliest tokens with theirs.
        """

    @property
    def prompt_logprobs(self) -> list[tuple[float, list[tuple[int, float]]]]:
        """
        In the first output, if asked for: one for each token of the prompt but the first.
        """

    def prompt_logprobs_between(self, start: int, stop: int) -> list[tuple[float, list[tuple[int, float]]]]:
        """
        A slice of `prompt_logprobs`, which for a long prompt are slow to convert all at once.
        """

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, found in the prefix cache."""

    @property
    def started_at(self) -> float:
        """
        When the request first left the queue, on the clock of `time.monotonic`.
        """

    @property
    def finish_reason(self) -> Literal['stop', 'length', 'error'] | None: ...

    @property
    def error(self) -> str | None:
        """The message, when finish_reason is 'error'."""

class Group:
    """The processes that share a model, as one of them sees it."""

    def __init__(self, rank: int, ranks: int, sockets: Sequence[int], nccl_library: str) -> None:
        """
        Takes the sockets over: the leader's to ranks 1, 2 ..., or a follower's one.
        """

    def end(self, reason: str) -> None:
        """Fails the engine, or its start. The first reason stands."""

def follow(model: Model, options: EngineOptions, group: Group) -> None:
    """
    Loads a follower's share, and runs the leader's steps. It raises when the group ends.
    """

def choose_gpus(count: int) -> list[int]:
    """The ordinals of so many GPUs, of which the first is this thread's."""

def use_gpu(ordinal: int) -> None:
    """For what this thread opens from now on."""

class Engine:
    """
    A loaded model with a thread that runs its requests. Any thread may call it.
    """

    def __init__(self, model: Model, options: EngineOptions, progress: Callable[[int, int], object] | None = None, group: Group | None = None) -> None:
        """Checks memory, then loads the weights. `progress` counts bytes."""

    @property
    def device(self) -> nybble._reports.DeviceReport: ...

    @property
    def max_model_len(self) -> int:
        """The most tokens of one request, prompt and output together."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def warnings(self) -> list[str]:
        """
        The engine's own, such as a reduced max_model_len. The model has its own list.
        """

    @property
    def failure(self) -> str | None:
        """
        Set for good once the device has failed. Open requests then end in errors.
        """

    def warm_up(self) -> None:
        """
        Captures every graph and loads the kernels now, instead of on first use.
        """

    def add_requests(self, requests: Sequence[tuple[Sequence[int], SamplingParameters]], cache_scope: bytes = ..., seed: int | None = None) -> list[int]:
        """
        Queues all the prompts and returns their ids, or raises and queues none. It never waits.

        They share cached pages only with requests of the same `cache_scope`, and together get the
        same share of a step's places as any other call's. With `seed`, those that have none of
        their own each get one that follows from it.
        """

    def cancel(self, request: int) -> None:
        """
        The request gives no more outputs. An unknown or finished id is ignored.
        """

    def take_outputs(self, timeout: float = 0.0) -> list[RequestOutput]:
        """
        At most one for each request, whoever added it. Waits up to `timeout` seconds for the first.
        """

    def take_output(self, request: int, timeout: float) -> RequestOutput | None:
        """The same for one request."""

    def fileno(self) -> int:
        """
        A descriptor that is readable while there are outputs to take. Do not read or close it.
        """

    def statistics(self) -> nybble._reports.EngineStatistics:
        """As of the last step, with the requests added since counted as waiting."""

    def expert_traffic(self) -> tuple[int, int]:
        """
        How often steps have used an offloaded expert, and how often it was not in the cache.
        """

    def reset_prefix_cache(self) -> None: ...

    def stop(self) -> None:
        """Ends the engine's thread, as a failure would."""

    def plan(self) -> nybble._reports.Plan: ...

    def record_drafts(self, is_on: bool) -> None:
        """
        Keeps each token that the model's drafter makes from now on, with its logits. That is slow.
        """

    def take_drafts(self) -> list[nybble._reports.DraftRecord]:
        """Those that were recorded since the last call, in order."""

    def logits(self, token_ids: Sequence[int]) -> Annotated[NDArray[numpy.float32], dict(shape=(None, None))]:
        """
        [tokens, vocabulary]. With max_num_batched_tokens=1 it takes the path that decoding takes.
        """

class QuantizedExport:
    """A plain checkpoint's weights as they load, in no dialect."""

    def __init__(self, folder: str | os.PathLike[str], **options: object) -> None:
        """
        `options` are the table's model options, of which `quantize` must be given.
        """

    def groups(self) -> list[tuple[str, str, list[tuple[str, int, int]]]]:
        """
        Matrices that are quantised together: role, format, and each one's module, rows and columns.
        """

    def copies(self) -> list[tuple[str, str, list[int], int]]:
        """
        Tensors that stay as they are, each as its name, safetensors type, shape and bytes.
        """

    def quantize(self, group: int) -> list[tuple[bytes, bytes, float]]:
        """The codes, scales and global scale of each of its matrices."""

    def copy(self, index: int, sink: Callable[[bytes], None]) -> None:
        """Calls `sink` with the tensor's bytes, a piece at a time."""

    @property
    def head_is_embedding(self) -> bool: ...

    @property
    def warnings(self) -> list[str]: ...

class Planner:
    """
    Plans for one device. On an untested kind, each kernel is checked when it is first chosen.
    """

    def __init__(self, device: str) -> None: ...

    @property
    def may_launch(self) -> bool:
        """If false, nothing is checked."""

    @may_launch.setter
    def may_launch(self, arg: bool, /) -> None: ...

    @property
    def failures(self) -> list[str]: ...

class DType(enum.Enum):
    FLOAT32 = 0

    BFLOAT16 = 1

    FLOAT16 = 2

class MatrixView:
    def __init__(self, arg0: int, arg1: DType, arg2: int, arg3: int, arg4: int, /) -> None:
        """Takes the address, dtype, rows, columns and row stride."""

class Launch:
    def __init__(self, arg0: int, arg1: int, arg2: int, /) -> None:
        """
        Takes the stream, and the address and bytes of a workspace that is aligned to 256 bytes.
        """

def quantize_weight(name: str, weight: MatrixView, format: str, codes: int, scales: int) -> float:
    """
    Writes the codes and block scales of a dense matrix on the host, and returns its global scale.
    """

class WeightMatrix:
    def __init__(self, name: str, format: str, rows: int, columns: int, codes: int, scales: int, global_scale: float, input_scale: float) -> None:
        """
        `codes` and `scales` are dense, in host memory that lives until the layer is loaded.
        """

    @staticmethod
    def fp8(name: str, rows: int, columns: int, codes: int, scales: int, rows_per_scale: int, scales_per_row: int) -> WeightMatrix:
        """The same, with a grid of float32 scales."""

class WeightStack:
    def __init__(self, matrices: Sequence[WeightMatrix], format: str, experts: int, gated: bool, bias: Sequence[float]) -> None: ...

class GatedActivation:
    @staticmethod
    def silu(limit: float) -> GatedActivation: ...

    @staticmethod
    def gpt_oss(limit: float) -> GatedActivation: ...

class RouterScore(enum.Enum):
    SOFTMAX = 0

    SIGMOID = 1

    SQRT_SOFTPLUS = 2

class Activations(enum.Enum):
    AS_GIVEN = 0

    FP8 = 1

    NATIVE_FP4 = 2

class MoeSettings:
    def __init__(self) -> None: ...

    @property
    def top_k(self) -> int: ...

    @top_k.setter
    def top_k(self, arg: int, /) -> None: ...

    @property
    def renormalize(self) -> bool: ...

    @renormalize.setter
    def renormalize(self, arg: bool, /) -> None: ...

    @property
    def activation(self) -> GatedActivation: ...

    @activation.setter
    def activation(self, arg: GatedActivation, /) -> None: ...

    @property
    def score(self) -> RouterScore: ...

    @score.setter
    def score(self, arg: RouterScore, /) -> None: ...

    @property
    def routing_scale(self) -> float: ...

    @routing_scale.setter
    def routing_scale(self, arg: float, /) -> None: ...

    @property
    def selection_bias(self) -> list[float]: ...

    @selection_bias.setter
    def selection_bias(self, arg: Sequence[float], /) -> None: ...

    @property
    def expert_map(self) -> list[int]: ...

    @expert_map.setter
    def expert_map(self, arg: Sequence[int], /) -> None: ...

    @property
    def shared_expert(self) -> bool: ...

    @shared_expert.setter
    def shared_expert(self, arg: bool, /) -> None: ...

    @property
    def activations(self) -> Activations: ...

    @activations.setter
    def activations(self, arg: Activations, /) -> None: ...

class Linear:
    """Planned for a device or a preset. 'cuda' is the thread's current GPU."""

    def __init__(self, planner: Planner, max_tokens: int, weights: WeightStack, activations: Activations) -> None: ...

    @property
    def packed_bytes(self) -> int: ...

    def workspace_bytes(self, tokens: int) -> int: ...

    def load(self, memory: int) -> None:
        """
        Packs into `packed_bytes` of zeroed memory, aligned to 256 bytes, and waits for that.
        """

    def run(self, arg0: MatrixView, arg1: MatrixView, arg2: Launch, /) -> None:
        """Takes the input, the output and the launch."""

class Moe:
    """Planned for a device or a preset. 'cuda' is the thread's current GPU."""

    def __init__(self, planner: Planner, max_tokens: int, gate_up: WeightStack, down: WeightStack, settings: MoeSettings) -> None: ...

    @property
    def packed_bytes(self) -> int: ...

    def workspace_bytes(self, tokens: int) -> int: ...

    def load(self, memory: int) -> None:
        """
        Packs into `packed_bytes` of zeroed memory, aligned to 256 bytes, and waits for that.
        """

    @property
    def top_k(self) -> int: ...

    @property
    def router_experts(self) -> int: ...

    def run(self, arg0: MatrixView, arg1: MatrixView, arg2: MatrixView, arg3: Launch, /) -> None:
        """Takes the input, the router's logits, the output and the launch."""

    def run_experts(self, arg0: MatrixView, arg1: int, arg2: MatrixView, arg3: MatrixView, arg4: Launch, /) -> None:
        """
        Takes the input, the address of dense int32 ids [tokens, top_k], their weights, the output
        and the launch.
        """

class MhcShape:
    def __init__(self, hidden: int, dtype: DType) -> None: ...

class MhcSettings:
    def __init__(self, rms_epsilon: float, pre_epsilon: float, sinkhorn_epsilon: float, post_scale: float, sinkhorn_iterations: int, epsilon_outside_root: bool, norm_epsilon: float) -> None: ...

class MhcMixing:
    def __init__(self, arg0: MatrixView, arg1: MatrixView, /) -> None:
        """Takes post and combination."""

class MhcWeights:
    def __init__(self, projection: int, scales: int, bases: int, norm: MatrixView | None) -> None: ...

class MhcPre:
    def __init__(self, arg0: Planner, arg1: int, arg2: MhcShape, arg3: MhcSettings, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: MhcWeights, arg2: MhcMixing, arg3: MatrixView, arg4: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class MhcPost:
    def __init__(self, arg0: Planner, arg1: int, arg2: MhcShape, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: MatrixView, arg2: MhcMixing, arg3: MatrixView, arg4: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class MhcPostPre:
    def __init__(self, arg0: Planner, arg1: int, arg2: MhcShape, arg3: MhcSettings, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: MatrixView, arg2: MhcMixing, arg3: MatrixView, arg4: MhcWeights, arg5: MhcMixing, arg6: MatrixView, arg7: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class MhcHead:
    def __init__(self, arg0: Planner, arg1: int, arg2: MhcShape, arg3: MhcSettings, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: MhcWeights, arg2: MatrixView, arg3: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class MhcSinkhorn:
    def __init__(self, arg0: Planner, arg1: int, arg2: MhcSettings, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: int, arg2: int, arg3: MatrixView, arg4: MhcMixing, arg5: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class BlockFormat(enum.Enum):
    NVFP4 = 0

    MXFP4 = 1

    MXFP8 = 2

class BlockScaledShape:
    def __init__(self, format: BlockFormat, columns: int, swizzled: bool, experts: int) -> None: ...

class BlockScaledView:
    def __init__(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: int, arg5: int, /) -> None:
        """
        Takes codes, scales, scale_rows, global_scales, expert_offsets and blockscale_offsets.
        """

class SiluAndMul:
    def __init__(self, arg0: Planner, arg1: int, arg2: int, arg3: DType, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: MatrixView, arg2: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class Quantize:
    def __init__(self, arg0: Planner, arg1: int, arg2: BlockScaledShape, arg3: DType, arg4: bool, arg5: int, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: MatrixView, arg1: BlockScaledView, arg2: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

class Dequantize:
    def __init__(self, arg0: Planner, arg1: int, arg2: BlockScaledShape, arg3: DType, /) -> None:
        """
        Takes the planner, the most tokens, and the fields of the operation in nybble/ops.
        """

    def workspace_bytes(self, arg: int, /) -> int: ...

    def run(self, arg0: BlockScaledView, arg1: MatrixView, arg2: Launch, /) -> None:
        """Takes the operation's Arguments in order, and the launch."""

def device_presets() -> list[str]:
    """GPUs that `plan` accepts as a device without their being present."""

def describe_device(device: str) -> nybble._reports.DeviceReport:
    """Of a local device or a preset."""

def why_unavailable(device: str) -> str | None:
    """None if the device can run on this machine; otherwise the reason."""

def plan(location: str | os.PathLike[str], options: EngineOptions, *, cuda: str | None = None, built_for: str | None = None, memory_bytes: int | None = None, with_free_memory_only: bool = False, with_speed: bool = False, context: int | None = None, rank: int = 0, **model_options: object) -> nybble._reports.Plan:
    """
    What an `Engine` would launch, from the config files or a built-in config.
    """

def cuda_build() -> str:
    """
    The toolkit and architectures that the kernels were compiled with and for; empty if none.
    """

def list_kernels(device: str) -> nybble._reports.KernelReports:
    """Runs nothing, so the device may be a preset."""

def selftest(device: str, progress: Callable[[int, int], object] | None = None) -> nybble._reports.KernelReports: ...

def moe_shapes() -> dict[str, nybble._reports.MoeShape]:
    """The MoE layers of well-known models, by name."""

def bench_moe(shape: nybble._reports.MoeShape, tokens: Sequence[int], *, device: str = 'auto', kernels: Sequence[str] = (), skew: float = 0.0, balanced: bool = False, activations: str = 'auto', progress: Callable[[int, int], object] | None = None) -> nybble._reports.MoeBenchmark:
    """
    Times each of `kernels` on the same weights; 'auto', or none, is the planner's choice.
    `skew` is the exponent of a power law over the experts' popularity.
    """

class FusionOptions:
    def __init__(self, width: int, tokens: Sequence[int], device: str, kernels: Mapping[str, str]) -> None: ...

def bench_mhc(options: FusionOptions, progress: Callable[[int, int], object] | None = None) -> nybble._reports.FusionBenchmark: ...

def bench_quantize(options: FusionOptions, experts: int, progress: Callable[[int, int], object] | None = None) -> nybble._reports.FusionBenchmark: ...

def measure_routing(engine: Engine, streams: int, context_tokens: int, decode_steps: int) -> nybble._reports.RoutingReport | None:
    """None for a dense model."""

def bench_decode(model: Model, options: EngineOptions, *, context_tokens: int = 1024, output_tokens: int | None = None, profile: bool = False, draft_lengths: Sequence[int] = (), streams: int = 1, mhc_apart: bool = False, acceptance_length: float | None = None, progress: Callable[[int, int], object] | None = None) -> nybble._reports.DecodeBenchmark:
    """
    Times `output_tokens` steps, and verify steps of `draft_lengths`. `progress` counts bytes.
    """

"""The plain dicts that the C++ core returns, ready for `json.dumps`. Sizes are in bytes."""

from typing import Any, Literal, TypedDict


class Option(TypedDict):
    """A row of nybble/engine/option_table.cpp."""

    name: str
    part: Literal["engine", "model", "source"]  # EngineOptions, ModelOptions, or the choice of files
    type: Literal["flag", "integer", "number", "text", "kernels", "speculation"]
    default: Any
    commands: list[str]
    command_defaults: dict[str, Any]  # for the commands that have another default
    flag: str
    metavar: str
    help: str


class DeviceReport(TypedDict):
    name: str
    backend: Literal["cuda", "cpu", "reference"]
    compute_capability: int  # 10 * major + minor; 0 on the host
    features: list[str]
    withheld: list[str]  # features that the hardware has and this build cannot use
    remedy: str  # for those
    run_on_hardware: bool  # whether this kind of device has been tested
    processors: int
    shared_memory_per_block: int
    memory_bytes: int
    bytes_per_second: float  # nominal


class KernelReport(TypedDict):
    op: str
    kernel: str
    reasons: list[str]  # why the device cannot run it; empty if it can
    cases: int
    error: float  # relative L2, in the case that came nearest to its tolerance
    tolerance: float
    failure: str | None


class KernelReports(TypedDict):
    device: DeviceReport
    kernels: list[KernelReport]


class RejectedKernel(TypedDict):
    kernel: str
    reasons: list[str]  # never empty: a kernel that could run says that it is estimated to be slower


class PlannedOperation(TypedDict):
    op: str  # embedding, add_norm, linear, rope, attention, moe, silu_and_mul, join or sample
    role: str  # its place in the model, such as qkv, router or head
    problem: str  # its shape, in one line
    calls: int  # in one step
    tokens: list[int]  # [first, last]
    kernel: str
    precision: str
    shared_memory_bytes: int
    workspace_bytes: int
    run_on_hardware: bool  # whether this kind of device has been tested
    rejected: list[RejectedKernel]


class UnplannedPart(TypedDict):
    op: str
    role: str
    problem: str
    reason: str


class ContextEstimate(TypedDict):
    tokens: int  # of a request, prompt and output together
    requests: int  # that run at once, with none pre-empted
    # Of one stream at that length. The first is None on a CPU, and from an engine that has loaded.
    expected_tokens_per_second: float | None
    limit_tokens_per_second: float


class Capacity(TypedDict):
    """What an engine holds. The counts are 0 if it could not start."""

    free_bytes: int | None  # before the model loads; None from an engine that has loaded
    max_model_len: int
    kv_cache_tokens: int
    max_num_seqs: int
    memory_note: str | None
    contexts: list[ContextEstimate]  # unless one length was asked for, the last is of max_model_len


class RankMemory(TypedDict):
    weight_bytes: int
    activation_bytes: int | None
    kv_bytes_per_token: int | None


class Offload(TypedDict):
    layers: int
    experts: int  # of those layers, which are all in host memory
    cached_experts: int
    host_bytes: int


class Plan(TypedDict):
    """If `runs` is false, the byte counts are lower bounds, and what only the engine could tell is None.

    With several ranks, kernels and bytes are those of the first, which has the largest share.
    """

    architecture: str
    device: DeviceReport
    build: str | None  # that was assumed, for a preset
    tensor_parallel_size: int
    link: str | None  # that was assumed between the ranks
    ranks: list[RankMemory]  # from `nybble.plan`, if there are several
    runs: bool  # whether the engine has the architecture
    operations: list[PlannedOperation]  # one for each distinct operation and token range
    unplanned: list[UnplannedPart]  # layers that no kernel takes, of a model that does not run
    weight_bytes: int  # on the device
    checkpoint_bytes: int | None
    activation_bytes: int | None
    offload: Offload | None  # if any layer's experts are in host memory
    kv_cache_dtype: str | None  # never "auto"
    kv_bytes_per_token: int | None  # of the layers without a window
    kv_bytes_per_sequence: (
        int | None
    )  # of those with one, once the context is longer, and of recurrent layers
    recurrent_bytes_per_sequence: int | None  # the last of those, which a decoded token reads and writes
    bytes_per_decoded_token: int  # weights read for one token; the KV cache comes on top
    fits: bool | None  # with all of the device's memory free
    max_model_len: int | None
    max_position_embeddings: int | None  # the model's own limit
    memory_note: str | None  # why it does not fit, or why the length is cut
    capacity: Capacity | None  # from `nybble.plan`, that of `serve` with its defaults
    limit_tokens_per_second: float  # of one stream, from the nominal bandwidth
    warnings: list[str]


class EngineStatistics(TypedDict):
    running: int
    waiting: int
    kv_pages: int
    kv_pages_in_use: int  # those that only the prefix cache holds count as free
    state_usage: float  # the same as a share, of whichever pool of pages or slots is fullest
    # Totals since the engine started.
    steps: int
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    preemptions: int
    drafts: int
    draft_tokens: int
    accepted_tokens: list[int]  # by their place in a draft; empty without speculation


class DraftRecord(TypedDict):
    seed: int  # of its request
    position: int  # that the token would have in the sequence
    place: int  # in its draft
    token: int
    logits: Any  # a float32 array over the drafter's vocabulary


class MoeShape(TypedDict):
    format: str  # "nvfp4", "mxfp4", "fp8" or "bf16"
    hidden: int
    width: int
    experts: int
    top_k: int
    bias: bool
    activation: str  # "silu", "clamped-silu" or "gpt-oss"


class MoeTiming(TypedDict):
    tokens: int
    kernel: str
    precision: str
    refusal: str | None  # why a forced kernel cannot run this count; the figures below are then 0
    microseconds: float  # a call: the median over replays
    spread: float  # (slowest replay - fastest) / median
    floor_microseconds: float
    experts_touched: float  # the mean over calls
    relative_error: float  # L2 against the reference, on sampled rows; NaN if the output is not finite
    # If so, the floor assumes twice the measured rate of arithmetic, and the reference above quantises alike.
    quantizes_activations: bool
    exact_relative_error: float  # against the reference that does not quantise


class MoeBenchmark(TypedDict):
    device: DeviceReport
    shape: MoeShape
    skew: float
    balanced: bool
    activations: Literal["float32", "bf16", "fp16", "fp8", "fp4"]
    measured_bytes_per_second: float
    measured_flops_per_second: float
    weight_sets: int
    rotated_bytes: int  # of all the sets, whose experts take turns
    timings: list[MoeTiming]  # by token count, then by kernel


class OffloadTiming(TypedDict):
    """Of decoding with experts in host memory."""

    hit_rate: float
    missed_bytes_per_step: float
    link_bytes_per_second: float  # of one large copy
    miss_bytes_per_second: float | None  # None for several streams, or if misses take too little of a step


class RoutingReport(TypedDict):
    """Mean distinct experts that a layer touches, each beside what uniform routing gives."""

    experts_per_step: float
    uniform_experts_per_step: float
    window_tokens: int
    experts_per_window: float
    uniform_experts_per_window: float


class RoleProfile(TypedDict):
    role: str
    launches: int  # in a step; on the host, calls
    microseconds: float  # of all those, with the other roles left out
    floor_microseconds: float


class VerifyStepTiming(TypedDict):
    draft_tokens: int
    microseconds: float  # the median, with the host's share
    profile: list[RoleProfile]  # empty unless it was asked for


class DraftingTiming(TypedDict):
    """Means over the steps in which every stream decodes."""

    adaptive: bool  # if not, every draft is as long as it may be
    tokens_per_second: float  # of all streams
    step_microseconds: float
    draft_length: float  # of each stream in a step
    acceptance_length: float  # likewise: the tokens that it gives, with the model's own


class DecodeBenchmark(TypedDict):
    device: DeviceReport
    architecture: str
    streams: int
    context_tokens: int
    output_tokens: int
    load_seconds: float
    prefill_tokens_per_second: float
    tokens_per_second: float  # of all streams, from the median step, by the wall clock
    step_microseconds: float  # the median
    spread: float  # (90th percentile step - 10th) / median
    measured_bytes_per_second: float
    bytes_per_token: int  # of weights and state: a step's over its tokens
    floor_microseconds: float
    limit_tokens_per_second: float
    weight_bytes: int  # on the device
    checkpoint_bytes: int
    warnings: list[str]  # the engine's
    routing: RoutingReport | None  # None for a dense model
    offload: OffloadTiming | None
    profile: list[RoleProfile]  # empty unless it was asked for
    verify_steps: list[VerifyStepTiming]
    drafting: list[DraftingTiming]  # with a drafter, which the figures above leave idle


class VariantTiming(TypedDict):
    kernels: str
    microseconds: float  # a call: the median over replays
    spread: float  # (slowest replay - fastest) / median
    relative_error: float  # of the worst timed output against the reference, on sampled rows


class FusionTiming(TypedDict):
    tokens: int
    bytes: int  # that the fused operation must read and write
    floor_microseconds: float  # for those bytes, at the measured rate of reading
    fused: VariantTiming
    unfused: VariantTiming


class FusionBenchmark(TypedDict):
    device: DeviceReport
    measured_bytes_per_second: float
    timings: list[FusionTiming]

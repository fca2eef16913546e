import gc

import pytest
import torch

from checkpoints import quantizers
from nybble import _core
from nybble.torch import Linear, MoE, QuantizedWeight, _launch
from torch_layers import (
    EXPERTS,
    FLOAT16_TOLERANCE,
    FP8_TOLERANCE,
    HIDDEN,
    TOP_K,
    WIDTH,
    Experts,
    Weights,
    assert_close,
    gpu_launches,
    inputs,
    on_cuda,
    on_each_device,
    on_hopper,
    random,
    relative_error,
    route,
)

in_each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


@pytest.fixture(scope="module")
def experts():
    return Experts()


def fp8_weight(device, block, *shape, seed=0):
    """Codes and scales for [E, N, K], and their values."""
    parts = [
        quantizers.fp8(plain, block or plain.shape) for plain in random(*shape, seed=seed) / shape[-1] ** 0.5
    ]
    codes, scales, values = (torch.stack(part) for part in zip(*parts, strict=True))
    return codes.to(device), (scales if block else scales.flatten()).to(device), values


@on_each_device
@pytest.mark.parametrize("block", [None, (1, HIDDEN), (128, 128)], ids=["tensor", "rows", "blocks"])
def test_fp8_weights(device, block):
    experts = Experts()
    weights = []
    for seed, projection in enumerate((experts.gate, experts.up, experts.down)):
        codes, scales, projection.values = fp8_weight(device, block, *projection.values.shape, seed=seed)
        weights.append((codes, scales))
    x, logits = inputs(70, device)
    moe = MoE(*(QuantizedWeight("fp8", *weight) for weight in weights), top_k=TOP_K)
    assert_close(moe(x, logits), experts.expected(x, *route(logits)))
    linear = Linear(QuantizedWeight("fp8", *(part[0] for part in weights[0])))
    assert_close(linear(x), x.float().cpu() @ experts.gate.values[0].T)


@on_hopper
def test_a_linear_layer_may_round_its_input_to_fp8(device):
    codes, scales, values = fp8_weight(device, (128, 128), 1, 5120, 2048)  # wide enough for it to pay
    x = random(2048, 2048).bfloat16()
    linear = Linear(QuantizedWeight("fp8", codes[0], scales[0]), activations="fp8")
    assert 0.01 < relative_error(linear(x.to(device)), x.float() @ values[0].T) < FP8_TOLERANCE


def test_fp8_scales_of_another_shape_are_refused():
    codes, scales, _ = fp8_weight("cpu", (128, 128), 2, 300, 200)
    with pytest.raises(_core.Error, match=r"\[2, 3, 2\] for blocks of 128 x 128, not \[2, 2, 3\]"):
        QuantizedWeight("fp8", codes, scales.mT)


@on_each_device
@in_each_format
def test_moe_takes_any_token_count(device, format):
    experts = Experts(format)
    moe = experts.layer(device)
    for tokens in (0, 1, 5, 70, 1100):
        x, logits = inputs(tokens, device)
        output = moe(x, logits)
        assert (output.dtype, output.device) == (x.dtype, x.device)
        assert_close(output, experts.expected(x, *route(logits)))
        assert torch.equal(moe(x, logits), output)


@on_cuda
@in_each_format
def test_moe_takes_two_launches_at_one_token(device, format):
    moe, arguments = Experts(format).layer(device), inputs(1, device)
    assert len(gpu_launches(lambda: moe(*arguments))) == 2


@on_each_device
@in_each_format
def test_linear_takes_any_leading_shape(device, format):
    weights, bias = Weights.random(format, 1, 100, HIDDEN, seed=1), random(100, seed=2)
    linear = Linear(weights.on(device, 0), bias.to(device))
    for leading in ((0,), (), (1,), (2, 3), (700,), (9000,)):
        x = random(*leading, HIDDEN).bfloat16()
        assert_close(linear(x.to(device)), x.float() @ weights.values[0].T + bias)


@on_each_device
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_linear_joins_weights_with_their_own_global_scales(device, format):
    parts = [(Weights.random(format, 3, rows, HIDDEN, seed=0), index) for index, rows in enumerate([100, 7])]
    linear = Linear([weights.on(device, index) for weights, index in parts], random(107).to(device))
    x, joined = random(5, HIDDEN).bfloat16(), torch.cat([weights.values[index] for weights, index in parts])
    assert_close(linear(x.to(device)), x.float() @ joined.T + random(107))


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0.75},
        {"activation": "gpt-oss", "up_bias": 6 * random(EXPERTS, WIDTH)},
        {
            "activation": "gpt-oss",
            "limit": 2,
            "gate_bias": random(EXPERTS, WIDTH, seed=1),
            "up_bias": random(EXPERTS, WIDTH, seed=2),
            "down_bias": random(EXPERTS, HIDDEN, seed=3),
        },
    ],
)
def test_activations_and_biases(device, experts, options):
    x, logits = inputs(20, device)
    assert_close(experts.layer(device, **options)(x, logits), experts.expected(x, *route(logits), **options))


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": False},
        {"router": "sigmoid", "routing_scale": 2.5, "selection_bias": random(EXPERTS) / 2},
        {"router": "sqrt-softplus", "renormalize": False},
    ],
)
def test_routers(device, experts, options):
    x, logits = inputs(20, device)
    assert_close(experts.layer(device, **options)(x, logits), experts.expected(x, *route(logits, **options)))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_callers_routing_skips_ids_out_of_range(device, experts, dtype):
    x, logits = inputs(20, device)
    ids, weights = route(logits, renormalize=False)
    ids = ids.to(dtype)
    ids[0], ids[1, 1], ids[2, 0] = -1, EXPERTS, (2**32 if dtype == torch.int64 else -7)
    output = experts.layer(device).experts(x, ids.to(device), weights.to(device))
    assert_close(output, experts.expected(x, ids, weights))
    assert not output[0].any()


@on_each_device
def test_parts_and_a_shared_expert_sum_to_the_whole(device, experts):
    shared = Experts(count=1, seed=20)
    bias = random(EXPERTS, HIDDEN)
    even = MoE(
        *experts.on(device, slice(0, None, 2)),
        TOP_K,
        expert_map=[0, -1, 1, -1, 2, -1, 3, -1],
        down_bias=bias[0::2],
        shared_expert=shared.on(device, 0),
    )
    odd = MoE(
        *experts.on(device, slice(1, None, 2)),
        TOP_K,
        expert_map=torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3], device=device),
        down_bias=bias[1::2],
    )
    x, logits = inputs(20, device)
    expected = experts.expected(x, *route(logits), down_bias=bias) + shared.outputs(x)[0]
    assert_close(even(x, logits).float() + odd(x, logits).float(), expected)


@on_each_device
@in_each_format
def test_narrow_dtypes_mean_the_same_as_their_bytes(device, format):
    weights = Weights.random(format, 1, 64, HIDDEN, seed=1)
    scale_dtype = torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu
    typed = QuantizedWeight(
        format,
        weights.codes[0].to(device).view(torch.float4_e2m1fn_x2),
        weights.scales[0].to(device).view(scale_dtype),
        weights.global_scales.item() if format == "nvfp4" else None,
    )
    x, _ = inputs(3, device)
    assert torch.equal(Linear(typed)(x), Linear(weights.on(device, 0))(x))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_logits(device, experts, dtype):
    x, logits = inputs(20, device)
    logits = logits.to(dtype)
    assert_close(experts.layer(device)(x, logits), experts.expected(x, *route(logits)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_cpu_keeps_the_inputs_dtype(experts, dtype):
    x, logits = inputs(5, "cpu")
    output = experts.layer("cpu")(x.to(dtype), logits)
    assert output.dtype == dtype
    assert_close(output, experts.expected(x, *route(logits)))


@on_cuda
@in_each_format
def test_float16_keeps_its_precision_on_a_gpu(device, format):
    experts = Experts(format)
    moe, linear = experts.layer(device), Linear(experts.gate.on(device, 0))
    for tokens in (1, 20, 300):
        x, logits = random(tokens, HIDDEN).half(), random(tokens, EXPERTS, seed=1)
        ids, weights = route(logits)
        combined = experts.expected(x, ids, weights)
        for name, output, expected in [
            ("moe", moe(x.to(device), logits.to(device)), combined),
            ("experts", moe.experts(x.to(device), ids.to(device), weights.to(device)), combined),
            ("linear", linear(x.to(device)), x.float() @ experts.gate.values[0].T),
        ]:
            assert output.dtype == torch.float16
            assert relative_error(output, expected) <= FLOAT16_TOLERANCE, f"{name} at {tokens} tokens"


@on_hopper
@pytest.mark.parametrize("tokens", [1, 20, 4096])
def test_fp8_activations_stay_close(device, tokens):
    experts = Experts("mxfp4")
    moe = experts.layer(device, activations="fp8")
    x, logits = inputs(tokens, device)
    output = moe(x, logits)
    error = relative_error(output, experts.expected(x, *route(logits)))
    assert error <= FP8_TOLERANCE
    assert tokens < 4096 or error > 0.01, "so many tokens should have been multiplied in FP8"
    assert torch.equal(moe(x, logits), output)


@on_each_device
def test_slices_of_wider_tensors(device, experts):
    moe = experts.layer(device)
    x, logits = inputs(9, device)
    if device == "cpu":
        x = x.float()  # which is not converted, so the kernel sees the stride
    wide_x, wide_logits = torch.cat([x * 2, x], 1), torch.cat([-logits, logits], 1)
    assert torch.equal(moe(wide_x[:, HIDDEN:], wide_logits[:, EXPERTS:]), moe(x, logits))


@on_each_device
def test_a_layer_outlives_its_weights_and_follows_its_models_dtype(device, experts):
    weights = experts.on(device, list(range(EXPERTS)))  # copies
    moe = MoE(*weights, TOP_K)
    del weights
    moe.to(device, torch.bfloat16)
    gc.collect()
    x, logits = inputs(5, device)
    with torch.inference_mode():
        assert_close(moe(x, logits), experts.expected(x, *route(logits)))


@on_each_device
def test_one_compiled_graph_serves_layers_and_token_counts(device, experts):
    def block(moe, linear, x, logits):
        weights, ids = logits.topk(TOP_K)
        return linear(moe(x, logits) + moe.experts(x, ids, weights))

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    linear = Linear(experts.gate.on(device, 0))
    first, second = experts.layer(device), experts.layer(device, renormalize=False)
    for moe, tokens, stance in ((first, 5, "default"), (second, 40, "fail_on_recompile")):
        arguments = (moe, linear, *inputs(tokens, device))
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*arguments), block(*arguments))


def assert_a_captured_graph_replays(moe, linear, x, logits):
    """It is captured on zeros, and replayed on the real inputs."""

    def block(x, logits, ids, weights):
        return moe(x, logits), moe.experts(x, ids, weights), linear(x)

    real = [x, logits.bfloat16(), *(part.to(x.device) for part in route(logits))]
    expected = block(*real)
    static = [torch.zeros_like(tensor) for tensor in real]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = block(*static)
    graph.replay()
    for target, source in zip(static, real, strict=True):
        target.copy_(source)
    graph.replay()
    assert all(map(torch.equal, outputs, expected))


@on_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "float16"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_captured_on_dummy_inputs_replays_on_real_ones(device, experts, tokens, dtype):
    x, logits = inputs(tokens, device)
    assert_a_captured_graph_replays(
        experts.layer(device), Linear(experts.gate.on(device, 0)), x.to(dtype), logits
    )


@on_hopper
@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_graph_with_fp8_activations_replays(device, tokens):
    experts = Experts("mxfp4")
    moe = experts.layer(device, activations="fp8")
    assert_a_captured_graph_replays(moe, Linear(experts.gate.on(device, 0)), *inputs(tokens, device))


@on_cuda
def test_launches_queue_on_the_current_stream(device, experts):
    moe = experts.layer(device)
    x, logits = inputs(40, device)
    expected = moe(x, logits)
    late_x = torch.zeros_like(x)
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # cycles; a launch on any other stream would read the zeros
        late_x.copy_(x)
        output = moe(late_x, logits)
    side.synchronize()
    assert torch.equal(output, expected)


def test_a_plan_made_during_a_capture_is_checked_after_it(monkeypatch):
    could_check = []
    plan = _launch.planner(lambda planner: could_check.append(planner.may_launch))
    for capturing in (True, True, False, False, True):
        monkeypatch.setattr(_launch, "_is_capturing", lambda _, answer=capturing: answer)
        plan(torch.device("cpu"))
    assert could_check == [False, True]


@pytest.mark.parametrize("preset", _core.device_presets())
def test_a_gpus_workspace_follows_the_calls_own_token_count(preset):
    def stack(rows, columns, per_expert):
        matrix = _core.WeightMatrix("weights", "nvfp4", rows, columns, 0, 0, 1, 0)
        return _core.WeightStack([matrix] * 128 * per_expert, "nvfp4", 128, per_expert == 2, [])

    settings = _core.MoeSettings()
    settings.top_k = 8
    planner = _core.Planner(preset)
    planner.may_launch = False
    moe = _core.Moe(planner, 2**24, stack(768, 2048, 2), stack(2048, 768, 1), settings)
    for tokens in (1, 7, 100, 5000, 87_382, 2**24):
        assert 0 < moe.workspace_bytes(tokens) <= 1.1 * tokens * 8 * (768 + 2048) * 2 + 8192

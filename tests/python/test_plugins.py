"""The plug-ins' parts that need no engine. test_plugin_engines.py runs them inside the engines."""

import ast
import logging
import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import nybble
from engines.launching import entry_points
from nybble._plugins import dialects
from nybble._plugins.audit import audit
from nybble._plugins.engines import SGLANG, VLLM
from nybble._plugins.experts import Activation, ExpertsMethod
from nybble._plugins.linear import HeadMethod, LinearMethod
from torch_layers import EXPERTS, HIDDEN, TOP_K, WIDTH, Experts, Weights, assert_close, inputs, random, route


def modules_after(program):
    program += "\nimport sys; print(sorted({name.partition('.')[0] for name in sys.modules}))"
    return set(ast.literal_eval(subprocess.check_output([sys.executable, "-c", program], text=True)))


# Just enough of each engine to register with, and then to start without asking for nybble.
_NOT_ASKING = """
import pkgutil, sys
from functools import partial
from types import SimpleNamespace as Fake

configs, hooks, choices = {}, [], []
sys.modules["vllm.model_executor.layers.quantization"] = Fake(
    QuantizationConfig=object, register_quantization_config=lambda name: partial(configs.setdefault, name)
)
sys.modules["sglang.srt.arg_groups.choices"] = Fake(add_moe_runner_backend_choices=choices.extend)
sys.modules["sglang.srt.plugins.hook_registry"] = Fake(plugin_hook=lambda target: hooks.append)
for target in %r:
    pkgutil.resolve_name(target)()
assert configs["nybble"].override_quantization_method({"quant_method": "mxfp4"}, None, hf_config=None) is None
assert choices == ["nybble"]
hooks[0](None, Fake(moe_runner_backend="auto"), role="scheduler")
"""


def test_unless_asked_the_entry_points_import_neither_nybble_nor_torch():
    assert entry_points().keys() == {"vllm.general_plugins", "sglang.srt.plugins"}
    modules = modules_after(_NOT_ASKING % list(entry_points().values()))
    assert "nybble_plugins" in modules
    assert not modules & {"nybble", "torch", "numpy"}


def test_a_vllm_that_cannot_be_registered_with_still_starts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization", SimpleNamespace())
    with caplog.at_level(logging.WARNING):
        pkgutil.resolve_name(entry_points()["vllm.general_plugins"])()
    assert "cannot take --quantization nybble" in caplog.text


def test_the_layers_need_no_package_that_an_engine_lacks():
    """vLLM wants an older llguidance than nybble does, so nybble is installed there without dependencies."""
    needed = modules_after("import nybble._plugins.experts, nybble._plugins.linear")
    others = needed - modules_after("import jinja2, numpy, tokenizers, torch") - sys.stdlib_module_names
    assert others == {"nybble"}


@pytest.mark.parametrize(
    ("engine", "supported", "others"),
    [
        (VLLM, ["0.26.0", "0.36.0+cu130", "0.36.2"], ["0.25.9", "0.30.0", "0.37.0rc1", "1.36.0"]),
        (SGLANG, ["1.0.1", "1.0.1.post2", "1.0.10"], ["0.5.9", "1.0.0", "1.1.1"]),
    ],
)
def test_versions(monkeypatch, engine, supported, others):
    for version in supported + others:
        monkeypatch.setattr(metadata, "version", {engine.name.lower(): version}.get)
        if version in supported:
            engine.require_supported_version()
        else:
            with pytest.raises(nybble.Error, match=f"^{engine.flag}: nybble supports .*, not {version}$"):
                engine.require_supported_version()
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")
    assert f"{engine.name} {' and '.join(engine.versions)}" in page


def instance_of(name, **attributes):
    return type(name, (), attributes)()


def test_an_unknown_fp4_method_is_refused_and_other_formats_stay_the_engines():
    known = {"CompressedTensorsW4A4Fp4": dialects.COMPRESSED_NVFP4}
    with_scheme = SimpleNamespace(scheme=instance_of("CompressedTensorsW4A4Fp4"))

    def dialect(method, layer=None):
        return dialects.dialect_of(VLLM, known, instance_of(method), layer, "o_proj")

    assert dialect("CompressedTensorsLinearMethod", with_scheme) is dialects.COMPRESSED_NVFP4
    assert dialect("Fp8LinearMethod") is None
    with pytest.raises(nybble.Error, match="o_proj needs vLLM's QuarkNvfp4MoEMethod"):
        dialect("QuarkNvfp4MoEMethod")
    with pytest.raises(nybble.Error, match="TransformMethod with CompressedTensorsW4A4Fp4"):
        dialect("CompressedTensorsLinearTransformMethod", with_scheme)


def test_awq_is_refused():
    method = instance_of("Fp4", quant_config=SimpleNamespace(group_size=16, is_awq=True))
    with pytest.raises(nybble.Error, match="o_proj: nybble does not support AWQ"):
        dialects.dialect_of(SGLANG, {"Fp4": dialects.MODELOPT}, method, None, "o_proj")


def plain_parameter(data, **attributes):
    return torch.nn.Parameter(data, requires_grad=False)


class PlainLinearMethod(LinearMethod):
    engine = VLLM
    parameter_classes = SimpleNamespace(
        ModelWeightParameter=plain_parameter, PerTensorScaleParameter=plain_parameter
    )


class PlainHeadMethod(HeadMethod, PlainLinearMethod):
    pass


class PlainExpertsMethod(ExpertsMethod):
    engine = SGLANG
    bias = "bias"

    def _activation(self, layer):
        return layer.activation

    def _expert_map(self, layer):
        return layer.expert_map


def test_a_model_may_not_keep_an_fp4_layer_from_nybble():
    model = torch.nn.Sequential(torch.nn.Module(), torch.nn.Module())
    model[0].quant_method = instance_of("ModelOptNvFp4EmbeddingMethod")
    audit(VLLM, model, "modelopt", is_draft=True)
    with pytest.raises(nybble.Error, match="the checkpoint is modelopt, with no layer for nybble"):
        audit(VLLM, model, "modelopt", is_draft=False)
    model[1].quant_method = PlainLinearMethod(dialects.MODELOPT, None, "1")
    audit(VLLM, model, "modelopt", is_draft=False)
    model[0].quant_method = instance_of("Mxfp4MoEMethod")
    with pytest.raises(nybble.Error, match="0 would run on vLLM's Mxfp4MoEMethod"):
        audit(VLLM, model, "modelopt", is_draft=False)


def test_joined_projections_keep_their_own_global_scales():
    method, layer = PlainLinearMethod(dialects.COMPRESSED_NVFP4, None, "qkv"), torch.nn.Module()
    method.create_weights(layer, HIDDEN, [40, 40, 40], weight_loader=None)
    weights, bias, (x, _) = Weights.random("nvfp4", 3, 40, HIDDEN, seed=1), random(120), inputs(5, "cpu")
    layer.weight_packed.copy_(weights.codes.flatten(0, 1))
    layer.weight_scale.view(torch.uint8).copy_(weights.scales.flatten(0, 1))
    layer.weight_global_scale.copy_(1 / weights.global_scales)
    method.process_weights_after_loading(layer)
    assert_close(method.apply(layer, x, bias), x.float() @ weights.values.flatten(0, 1).T + bias)
    assert [held.numel() for held in layer.parameters()] == [0]
    for reload in (method.process_weights_after_loading, layer.weight.weight_loader):
        with pytest.raises(nybble.Error, match=r"qkv: .* cannot be reloaded"):
            reload(layer)


def make_head(seed=None):
    """Its method, the layer, and the weight's values. Without a seed, nothing is loaded."""
    method, layer = PlainHeadMethod(dialects.MODELOPT, None, "lm_head"), torch.nn.Module()
    method.create_weights(layer, HIDDEN, [40], weight_loader=None)
    weights = Weights.random("nvfp4", 1, 40, HIDDEN, seed=seed or 0)
    if seed:
        layer.weight.copy_(weights.codes[0])
        layer.weight_scale.view(torch.uint8).copy_(weights.scales[0])
        layer.weight_scale_2.copy_(weights.global_scales)
    method.process_weights_after_loading(layer)
    return method, layer, weights.values[0]


def test_different_heads_have_different_weights():
    assert not torch.equal(make_head(1)[1].weight, make_head(2)[1].weight)


def test_a_head_that_was_never_loaded_runs_only_with_anothers_weight():
    (method, draft, _), (_, target, values), (x, _) = make_head(), make_head(1), inputs(5, "cpu")
    with pytest.raises(nybble.Error, match="lm_head: vLLM loaded no codes"):
        method.apply(draft, x)
    compiled = torch.compile(lambda x: method.apply(draft, x), backend="eager", fullgraph=True)
    for draft.weight in (target.weight, plain_parameter(values.to(x.dtype))):
        assert_close(method.apply(draft, x), x.float() @ values.T)
        assert_close(compiled(x), x.float() @ values.T)


def test_a_head_cannot_be_cut():
    """As SGLang would for a draft with a smaller vocabulary."""
    method, layer, _ = make_head(1)
    layer.weight = plain_parameter(layer.weight[:10])
    with pytest.raises(nybble.Error, match="packed weights cannot be cut"):
        method.apply(layer, inputs(5, "cpu")[0])


def empty_experts(dialect, activation, expert_map=None, held=EXPERTS, width=WIDTH):
    method, layer = PlainExpertsMethod(dialect, None, "experts"), torch.nn.Module()
    layer.activation, layer.expert_map, layer.top_k = activation, expert_map, TOP_K
    method.create_weights(layer, held, HIDDEN, width, torch.bfloat16, weight_loader=None)
    return method, layer


def load_experts(layer, experts, held=slice(None)):
    for name, part in [("weight", "codes"), ("weight_scale", "scales"), ("weight_scale_2", "global_scales")]:
        gate, up, down = (getattr(each, part)[held] for each in (experts.gate, experts.up, experts.down))
        for parameter, values in [(f"w13_{name}", torch.stack([gate, up], 1)), (f"w2_{name}", down)]:
            target = getattr(layer, parameter).view(values.dtype)
            target.copy_(values.view(target.shape))


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (Activation(None), {}),
        (Activation(0.5), {"limit": 0.5}),
        (Activation(0.5, 1.702, 1.0), {"activation": "gpt-oss", "limit": 0.5}),
    ],
)
def test_a_ranks_experts(activation, options):
    experts, (x, logits) = Experts(), inputs(9, "cpu")
    method, layer = empty_experts(dialects.MODELOPT, activation, [-1, 0, -1, 1, -1, 2, -1, 3], held=4)
    load_experts(layer, experts, slice(1, None, 2))
    method.process_weights_after_loading(layer)
    ids, weights = route(logits)
    assert_close(
        layer.nybble.experts(x, ids, weights), experts.expected(x, ids, weights * (ids % 2), **options)
    )
    assert not list(layer.parameters())


@pytest.mark.parametrize(
    ("dialect", "activation", "width", "reason"),
    [
        (dialects.MODELOPT, Activation(7, 1.0, 0.0), WIDTH, "alpha 1.0 and beta 0.0"),
        (dialects.MODELOPT, Activation(7, 1.702, 1, alternates=True), WIDTH, "rows alternate"),
        (dialects.GPT_OSS, Activation(None), WIDTH, "rows do not alternate"),
        (dialects.COMPRESSED_MXFP4, Activation(None), 48, "48 columns are not whole blocks of 32"),
    ],
)
def test_experts_are_refused_before_they_load(dialect, activation, width, reason):
    with pytest.raises(nybble.Error, match=f"^--moe-runner-backend nybble: experts: .*{reason}"):
        empty_experts(dialect, activation, width=width)


def test_weights_that_were_never_loaded_are_refused():
    method, layer = empty_experts(dialects.MODELOPT, Activation(None))
    with pytest.raises(nybble.Error, match="loaded no codes or block scales or global scale for gate"):
        method.process_weights_after_loading(layer)


def test_the_engines_copy_leaves_torchs_cache_even_if_the_model_keeps_its_parameters(monkeypatch):
    method, layer = empty_experts(dialects.MODELOPT, Activation(None))
    load_experts(layer, Experts())
    kept, alive = list(layer.parameters()), []
    storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in kept]
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: alive.append(sum(not each.expired() for each in storages))
    )
    method.process_weights_after_loading(layer)
    assert alive == [0]


def test_the_cores_refusal_names_the_layer():
    method, layer = empty_experts(dialects.MODELOPT, Activation(None))
    load_experts(layer, Experts())
    layer.w2_weight_scale.view(torch.uint8)[3, 1, 1] = 0x7F
    with pytest.raises(nybble.Error, match=r"experts: .*down\[3\]"):
        method.process_weights_after_loading(layer)

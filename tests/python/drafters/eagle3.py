"""EAGLE-3 heads."""

import torch
from transformers import AutoConfig, AutoModel

from checkpoints import VOCABULARY, Checkpoint, build_oracle
from checkpoints.families import Weights

from .comparing import Oracle

DRAFT_VOCABULARY = 120
TARGET_LAYERS = 6  # so that the usual boundaries are 2, 3 and 3, and others can differ from them
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def _layer_config(hidden, changes):
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": 224,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "max_position_embeddings": 8,  # Published heads say less than they are run with.
    } | changes


def _add_layer(weights, config):
    hidden, dimension, width = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    queries, keys = dimension * config["num_attention_heads"], dimension * config["num_key_value_heads"]
    biased = config.get("attention_bias", False)
    for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        weights.norm(f"layers.0.{norm}", hidden)
    for name, rows, gain in [("q", queries, 2.0), ("k", keys, 0.7), ("v", keys, 1.0)]:
        weights.linear(f"layers.0.self_attn.{name}_proj", rows, 2 * hidden, gain, biased)
    weights.linear("layers.0.self_attn.o_proj", hidden, queries, 1.5, biased)
    if config["model_type"] == "qwen3":
        weights.norm("layers.0.self_attn.q_norm", dimension)
        weights.norm("layers.0.self_attn.k_norm", dimension)
    weights.linear("layers.0.mlp.gate_proj", width, hidden, 1.0)
    weights.linear("layers.0.mlp.up_proj", width, hidden, 1.0)
    weights.linear("layers.0.mlp.down_proj", hidden, width, 1.0)
    weights.add("norm.weight", (hidden,), 2 / hidden**0.5)


class Eagle3:
    """`boundaries` are numbers of the model's layers. With none, the head reads its final, normed state.

    `switches` go into the config. `own` names which of its embedding and output head it stores.
    """

    def __init__(self, target, boundaries=(1, 4, 5), switches=(), own=("lm_head",), **layer):
        self.target, self.boundaries, self.switches = target, boundaries, set(switches)
        target_hidden = target.config.get("text_config", target.config)["hidden_size"]
        self.layer = _layer_config(target_hidden, layer)
        hidden = self.layer["hidden_size"]
        self.settings = dict.fromkeys(switches, True)
        if hidden != target_hidden:
            self.settings["target_hidden_size"] = target_hidden
        weights = Weights()
        _add_layer(weights, self.layer)
        if boundaries:
            weights.linear("fc", hidden, len(boundaries) * target_hidden, 0.4)
        if "norm_before_fc" in switches:
            weights.norm("input_norm", len(boundaries) * target_hidden)
        for index in range(len(boundaries) if "fc_norm" in switches else 0):
            weights.norm(f"fc_norm.{index}", target_hidden)
        if "embed_tokens" in own:
            weights.add("embed_tokens.weight", (VOCABULARY, hidden), 0.5)
        self.weights, self.token_ids = dict(weights), None
        if "lm_head" in own:
            weights.add("own_head", (DRAFT_VOCABULARY, hidden), 1.0)
            self.weights["lm_head.weight"] = weights["own_head"]
            order = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
            self.token_ids = order[:DRAFT_VOCABULARY].sort().values
            self.settings["draft_vocab_size"] = DRAFT_VOCABULARY

    def checkpoint(self, dialect):
        """`dialect` is specforge, modelopt or speculators. The oracle follows what is then quantised."""
        tensors = {name: weight.bfloat16() for name, weight in self.weights.items()}
        if self.token_ids is not None:
            tensors["d2t"] = self.token_ids - torch.arange(DRAFT_VOCABULARY)
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.token_ids)
        if dialect == "speculators":
            config = {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "transformer_layer_config": self.layer,
                "norm_before_residual": False,
                _LAYER_IDS: list(self.boundaries),
            }
            return Checkpoint(config | self.settings, self.weights, tensors)
        # As nvidia/gpt-oss-120b-Eagle3-v3, a head that reads the last layer's output lists boundaries.
        shift = 0 if TARGET_LAYERS in self.boundaries else 1
        nested = {_LAYER_IDS: [boundary - shift for boundary in self.boundaries]}
        nested["use_aux_hidden_state"] = bool(self.boundaries)
        config = (
            {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": nested} | self.layer | self.settings
        )
        if dialect == "specforge":
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        elif "norm_before_fc" in config:
            nested["norm_before_fc"] = config.pop("norm_before_fc")
        return Checkpoint(config, self.weights, tensors)

    def oracle(self):
        """transformers' own attention, rotation and MLP, with q, k and v twice as wide."""
        target = build_oracle(self.target.config, self.target.weights)
        model = AutoModel.from_config(
            AutoConfig.for_model(**self.layer), dtype=torch.float32, attn_implementation="eager"
        )
        layer = model.layers[0]
        for name, parameter in layer.named_parameters():
            parameter.data = self.weights[f"layers.0.{name}"]
        embedding = self.weights.get("embed_tokens.weight", target.model.embed_tokens.weight)
        head = self.weights.get("lm_head.weight", target.lm_head.weight)
        window = self.layer.get("sliding_window")

        def run(states, tokens):
            normed = self._norm(states, "layers.0.hidden_norm")
            both = torch.cat([layer.input_layernorm(embedding[tokens]), normed], -1)[None]
            positions = torch.arange(len(tokens))
            distances = positions[:, None] - positions
            mask = torch.where((distances >= 0) & (distances < (window or len(tokens))), 0, -torch.inf)
            rotation = model.rotary_emb(both, positions[None])
            attended, _ = layer.self_attn(both, position_embeddings=rotation, attention_mask=mask[None, None])
            residual = (normed if "norm_before_residual" in self.switches else states)[-1] + attended[0, -1]
            residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
            output = self._norm(residual, "norm")
            return head @ output, output if "norm_output" in self.switches else residual

        token_ids = None if self.token_ids is None else self.token_ids.tolist()
        return Oracle(lambda tokens: self._take_in(target.model, tokens), run, token_ids)

    def _norm(self, values, module):
        weight = self.weights[f"{module}.weight"]
        return torch.nn.functional.rms_norm(values, weight.shape, weight, self.layer["rms_norm_eps"])

    def _take_in(self, decoder, tokens):
        residuals = []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0]))
            for module in [*decoder.layers, decoder.norm]
        ]
        final = decoder(tokens[None], use_cache=False).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        if not self.boundaries:
            return final
        states = torch.cat([residuals[boundary] for boundary in self.boundaries], -1)
        if "norm_before_fc" in self.switches:
            states = self._norm(states, "input_norm")
        if "fc_norm" in self.switches:
            parts = enumerate(states.chunk(len(self.boundaries), -1))
            states = torch.cat([self._norm(part, f"fc_norm.{index}") for index, part in parts], -1)
        return states @ self.weights["fc.weight"].T

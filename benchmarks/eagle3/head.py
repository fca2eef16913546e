"""An EAGLE-3 head in plain torch, stored as SpecForge stores one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def make_config(target: Any, draft_vocabulary: int) -> dict[str, Any]:
    """`target` is the model's config. The two optional norms keep a short training stable."""
    layers, heads = target.num_hidden_layers, target.hidden_size // 64
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.hidden_size * 5 // 4,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4 if heads % 4 == 0 else heads,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocabulary,
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {_LAYER_IDS: [1, layers // 2 - 1, layers - 2]},
        "dtype": "bfloat16",
    }


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self.dimension = config["hidden_size"], config["head_dim"]
        self.base = config["rope_theta"]
        queries, keys = (
            config[key] * self.dimension for key in ("num_attention_heads", "num_key_value_heads")
        )
        self.q_proj = _linear(2 * hidden, queries)
        self.k_proj = _linear(2 * hidden, keys)
        self.v_proj = _linear(2 * hidden, keys)
        self.o_proj = _linear(queries, hidden)

    def forward(self, inputs: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        """`earlier` has the keys and values of the drafts before this one, and gains this one's."""
        place, rows = len(earlier), torch.arange(inputs.shape[1], device=inputs.device)
        queries, keys, values = (
            projection(inputs).unflatten(-1, (-1, self.dimension)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = self._rotate(queries, rows + place), self._rotate(keys, rows + place)
        group = queries.shape[1] // keys.shape[1]
        earlier.append((keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)))
        # A row sees the rows up to itself that were made of the model's states, and its own later drafts.
        visible = torch.cat([rows[:, None] >= rows, *[rows[:, None] == rows] * place], 1)
        keys, values = (torch.cat(tensors, 2) for tensors in zip(*earlier, strict=True))
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible)
        output: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return output

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        exponents = torch.arange(0, self.dimension, 2, device=heads.device) / self.dimension
        angles = positions[:, None] * self.base**-exponents
        cosines, sines = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, width, epsilon = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(hidden, epsilon)
        self.hidden_norm = nn.RMSNorm(hidden, epsilon)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(hidden, epsilon)
        shapes = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
        self.mlp = nn.ModuleDict({name: _linear(*shape) for name, shape in shapes.items()})

    def forward(self, embedded: Tensor, state: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        both = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], -1)
        residual = state + self.self_attn(both, earlier)
        normed = self.post_attention_layernorm(residual)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        output: Tensor = residual + self.mlp["down_proj"](gated)
        return output


class Head(nn.Module):
    d2t: Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        hidden, epsilon = config["hidden_size"], config["rms_norm_eps"]
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, epsilon) for _ in self.boundaries)
        self.fc = _linear(len(self.boundaries) * hidden, hidden)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(hidden, epsilon)
        self.lm_head = _linear(hidden, config["draft_vocab_size"])
        self.register_buffer("d2t", torch.zeros(config["draft_vocab_size"], dtype=torch.int64))

    @property
    def boundaries(self) -> list[int]:
        """It reads the model's residual after each of these numbers of layers."""
        return [layer + 1 for layer in self.config["eagle_config"][_LAYER_IDS]]

    @property
    def token_ids(self) -> Tensor:
        """The model's id for each logit."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def forward(self, states: Tensor, embedded: Tensor) -> Iterator[Tensor]:
        """The logits of each draft in turn, from every row at once, as if the drafts before it were right.

        `states` is [batch, rows, boundaries, hidden], and `embedded` [batch, rows + drafts, hidden].
        Draft k of row i scores token i + k + 2.
        """
        rows = states.shape[1]
        normed = [norm(states[:, :, index].float()) for index, norm in enumerate(self.fc_norm)]
        state = self.fc(torch.cat(normed, -1)).float()
        earlier: list[tuple[Tensor, Tensor]] = []
        for first in range(1, embedded.shape[1] - rows + 1):
            state = self.norm(self.midlayer(embedded[:, first : first + rows].float(), state, earlier))
            yield self.lm_head(state)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tensors = {
            name: tensor.bfloat16() if tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        save_file(tensors, folder / "model.safetensors")

    @staticmethod
    def load(folder: Path) -> "Head":
        head = Head(json.loads((folder / "config.json").read_text()))
        head.load_state_dict(load_file(folder / "model.safetensors"))
        return head

"""Counts and times one decode step of a small random DeepSeek-V4, before and after the mHC swap."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config

from benchmarks.options import positive
from nybble.transformers import accelerate

_PROMPT_TOKENS = 32


def make_model(hidden: int, layers: int, device: torch.device) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": 1024,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "head_dim": 64,
        "q_lora_rank": 128,
        "o_lora_rank": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "layer_types": ["sliding_attention"] * layers,
        "mlp_layer_types": ["moe"] * layers,
    }
    torch.manual_seed(0)
    build: Any = AutoModelForCausalLM.from_config
    model = build(DeepseekV4Config(**settings), dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(("_hc", "hc_head")):  # as in the published checkpoint
            module.float()
    return model.to(device).eval()


def count_launches(step: Any, device: torch.device) -> int:
    """On a GPU, kernels. On the CPU, operators that Python calls, views included."""
    with torch.profiler.profile(acc_events=True) as profile:
        step()
    events = profile.events() or []
    if device.type == "cuda":
        return sum(event.device_type.name == "CUDA" for event in events)
    return sum(event.cpu_parent is None for event in events)


@torch.no_grad()
def measure(model: Any, steps: int) -> tuple[int, float, torch.Tensor]:
    """Launches and median milliseconds of a step, and the prompt's logits."""
    prompt = torch.arange(_PROMPT_TOKENS, device=model.device)[None]
    output = model(prompt, use_cache=True)

    def step() -> float:
        start = time.perf_counter()
        model(prompt[:, -1:], past_key_values=output.past_key_values).logits.cpu()
        return 1e3 * (time.perf_counter() - start)

    times = [step() for _ in range(steps)]
    return count_launches(step, model.device), statistics.median(times), output.logits.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--hidden", type=positive, default=4096)
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--steps", type=positive, default=101)
    options = parser.parse_args()

    original = make_model(options.hidden, options.layers, options.device)
    swapped = copy.deepcopy(original)
    print(accelerate(swapped), "\n\n| | Launches | ms a step |\n|---|---|---|")
    logits = []
    for name, model in (("before", original), ("after", swapped)):
        launches, milliseconds, prompt_logits = measure(model, options.steps)
        print(f"| {name} | {launches} | {milliseconds:.1f} |")
        logits.append(prompt_logits)
    differences = (logits[1] - logits[0]).norm(dim=-1) / logits[0].norm(dim=-1)
    print(f"\nThe median relative L2 difference of a position's logits is {differences.median():.4f}.")


if __name__ == "__main__":
    main()

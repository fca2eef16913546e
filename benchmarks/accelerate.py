"""Counts and times one decode step of a small random DeepSeek-V4, before and after the mHC swap."""

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config

from benchmarks.options import positive
from benchmarks.timing import device_name
from nybble.transformers import accelerate

_PROMPT_TOKENS = 32
_WARM_UP_STEPS = 3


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


class Decoder:
    """A model that has read a prompt."""

    def __init__(self, model: Any) -> None:
        self._model = model
        prompt = torch.arange(_PROMPT_TOKENS, device=model.device)[None]
        output = model(prompt, use_cache=True)
        self._token, self._cache = prompt[:, -1:], output.past_key_values
        self.prompt_logits = output.logits.float().cpu()

    def step(self) -> float:
        """Milliseconds until the next token's logits are on the host."""
        start = time.perf_counter()
        self._model(self._token, past_key_values=self._cache).logits.cpu()
        return 1e3 * (time.perf_counter() - start)

    def profile(self) -> tuple[int, float | None]:
        """A step's kernels and their milliseconds. On the CPU: operators that Python calls, even views."""
        with torch.profiler.profile(acc_events=True) as profile:
            self.step()
        events = profile.events() or []
        if self._model.device.type != "cuda":
            return sum(event.cpu_parent is None for event in events), None
        on_gpu = [event for event in events if event.device_type.name == "CUDA"]
        kernels = [event for event in on_gpu if not event.name.startswith(("Memcpy", "Memset"))]
        return len(kernels), sum(kernel.time_range.elapsed_us() for kernel in kernels) / 1e3


@torch.no_grad()
def compare(original: Any, swapped: Any, steps: int) -> None:
    decoders = {"before": Decoder(original), "after": Decoder(swapped)}
    # They take turns, so that drift harms both alike. The profiler comes last: it slows later launches.
    rounds = [[decoder.step() for decoder in decoders.values()] for _ in range(_WARM_UP_STEPS + steps)]
    print("| | Launches | ms a step | ms in GPU kernels |\n|---|---|---|---|")
    for index, (name, decoder) in enumerate(decoders.items()):
        milliseconds = statistics.median(times[index] for times in rounds[_WARM_UP_STEPS:])
        launches, busy = decoder.profile()
        print(f"| {name} | {launches} | {milliseconds:.2f} | {'' if busy is None else f'{busy:.2f}'} |")
    before, after = (decoder.prompt_logits for decoder in decoders.values())
    differences = (after - before).norm(dim=-1) / before.norm(dim=-1)
    print(f"\nThe median relative L2 difference of a position's logits is {differences.median():.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--hidden", type=positive, default=4096)
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--steps", type=positive, default=101)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch cannot use a GPU")

    device = torch.device(options.device)
    original = make_model(options.hidden, options.layers, device)
    swapped = copy.deepcopy(original)
    report = accelerate(swapped)
    print(f"On {device_name(device)}:\n{report}\n")
    if not report.replaced:
        sys.exit("nothing was replaced, so there is nothing to compare")
    compare(original, swapped, options.steps)


if __name__ == "__main__":
    main()

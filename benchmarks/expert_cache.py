"""Measures how often a trained model finds its experts in a cache that holds some of them."""

import nybble
from benchmarks.speculation import prompts_by_kind, prompts_parser


def hit_rate(llm: nybble.LLM, prompts: list[str], max_tokens: int) -> float:
    """Of one stream, with its prompts' steps."""
    engine = llm._generator.engine
    earlier_uses, earlier_misses = engine.expert_traffic()
    for prompt in prompts:
        llm.chat([{"role": "user", "content": prompt}], max_tokens=max_tokens, temperature=0)
    uses, misses = engine.expert_traffic()
    return 1 - (misses - earlier_misses) / (uses - earlier_uses)


def main() -> None:
    parser = prompts_parser(__doc__)
    parser.add_argument("--cache-sizes", type=int, nargs="+", default=[96, 192, 288, 384, 576])
    options = parser.parse_args()

    kinds = prompts_by_kind(options.gsm8k)
    print(f"| Cached experts | {' | '.join(kinds)} |\n|---|{'---|' * len(kinds)}")
    for size in options.cache_sizes:
        with nybble.LLM(
            options.model, options.device, options.quantize, offload_experts=True, expert_cache_size=size
        ) as llm:
            offload = llm._generator.engine.plan()["offload"]
            assert offload is not None
            rates = [f"{hit_rate(llm, prompts, options.max_tokens):.0%}" for prompts in kinds.values()]
        cached = offload["cached_experts"]
        print(f"| {cached}, or {cached / offload['experts']:.1%} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()

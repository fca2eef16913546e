"""Times one stream on the CPU beside llama.cpp: the same model, threads and prompt, taking turns."""

import argparse
import functools
import importlib
import os
import random
import statistics
import time
from collections.abc import Callable

import nybble
from benchmarks.options import positive

# Takes a prompt and a count of steps. Gives the time at which each token was ready, the prompt's first.
Stream = Callable[[list[int], int], list[float]]


def nybble_stream(llm: nybble.LLM, prompt: list[int], steps: int) -> list[float]:
    parts = llm.stream(prompt, max_tokens=steps + 1, temperature=0, ignore_eos=True)
    return [time.perf_counter() for _ in parts]


def open_llama_cpp(path: str, context: int, threads: int, flash_attention: bool) -> Stream:
    model = importlib.import_module("llama_cpp").Llama(
        path,
        n_ctx=context,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        verbose=False,
    )

    def stream(prompt: list[int], steps: int) -> list[float]:
        model.reset()
        times = []
        # As in llama-bench, it is fed tokens and samples none.
        for tokens in [prompt, *([prompt[step % len(prompt)]] for step in range(steps))]:
            model.eval(tokens)
            times.append(time.perf_counter())
        return times

    return stream


def rates(stream: Stream, prompt: list[int], steps: int) -> tuple[float, float]:
    """Tokens a second of prefill, and of decode."""
    start = time.perf_counter()
    times = stream(prompt, steps)
    return len(prompt) / (times[0] - start), steps / (times[-1] - times[0])


def summary(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a plain checkpoint, which nybble quantises as it loads")
    parser.add_argument("gguf", nargs="*", help="the same model's files for llama-cpp-python")
    parser.add_argument("--quantize", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--quantize-head", default="fp8")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=positive, default=512)
    parser.add_argument("--steps", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)

    context = options.prompt_tokens + options.steps + 1
    streams: dict[str, Stream] = {}
    for name in options.quantize:
        llm = nybble.LLM(
            options.model, "cpu", name, quantize_head=options.quantize_head, max_model_len=context
        )
        streams[f"nybble, {name}"] = functools.partial(nybble_stream, llm)
    for path in options.gguf:
        for flash_attention in (False, True):
            name = f"llama.cpp, {os.path.basename(path)}" + ", flash attention" * flash_attention
            streams[name] = open_llama_cpp(path, context, options.threads, flash_attention)

    prompt = random.Random(0).choices(range(100, 256), k=options.prompt_tokens)
    for stream in streams.values():
        stream(prompt[:64], 4)  # brings the weights into memory
    rounds = [
        {name: rates(stream, prompt, options.steps) for name, stream in streams.items()}
        for _ in range(options.rounds)
    ]
    print("| | Prefill, tokens/s | Decode, tokens/s |\n|---|---|---|")
    for name in streams:
        prefill, decode = zip(*(each[name] for each in rounds), strict=True)
        print(f"| {name} | {summary(prefill)} | {summary(decode)} |")


if __name__ == "__main__":
    main()

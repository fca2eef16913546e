"""Continues several prompts in one batch. Usage: batch.py [MODEL]"""

import sys

import nybble

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
llm = nybble.LLM(model, quantize="nvfp4")

prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time"]
for prompt, result in zip(prompts, llm.generate(prompts, max_tokens=24, temperature=0), strict=True):
    print(f"{prompt + result.text!r} ({result.finish_reason}, {len(result.token_ids)} tokens)")

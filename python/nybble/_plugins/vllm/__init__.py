"""`vllm serve MODEL --quantization nybble`."""

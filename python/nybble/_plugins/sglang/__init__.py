"""`sglang serve --model-path MODEL --moe-runner-backend nybble`."""

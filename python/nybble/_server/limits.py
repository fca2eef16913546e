"""What one request may hold. docs/serving.md states these."""

BODY_BYTES = 16 << 20
NESTING = 64
N = 128
# Both count a prompt once for each of its `n` choices.
SEQUENCES = 4096
PROMPT_TOKENS = 1 << 23
MESSAGES = 4096
TOOLS = 1024
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 1024

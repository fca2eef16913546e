"""Streams a reply from a chat model, quantised to FP4 as it loads. Usage: chat.py [MODEL]"""

import sys

import nybble

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
llm = nybble.LLM(model, quantize="nvfp4")

messages = [{"role": "user", "content": "What is the capital of France?"}]
for part in llm.stream_chat(messages, max_tokens=64):
    print(part.text, end="", flush=True)
print()

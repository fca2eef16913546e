"""A program with vLLM's `--version` and `serve`, whose replies are made up. `--fault` makes it misbehave."""

import argparse
import gzip
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--version", action="version", version="0.99.0")
for flag in ("--host", "--port", "--quantization", "--profiler-config", "--fault"):
    parser.add_argument(flag)
arguments, _ = parser.parse_known_args()


def choice(request, index):
    """The plug-in, each other prompt of the request, and decoding each take their own amount off."""
    prompt, drawn = request["prompt"][index], list(range(request["max_tokens"]))
    offset = 1 + 0.25 * bool(arguments.quantization) + 0.01 * (len(request["prompt"]) - 1)
    values = [-token / 100 - offset - 0.5 for token in drawn]
    if request.get("echo") and not request.get("return_token_ids"):
        values = [None, *(-token / 100 - offset for token in prompt[1:]), *values]
    if arguments.fault == "infinite":
        values[1] = -9999.0
    token_ids = drawn if request.get("return_token_ids") else None
    return {"index": index, "logprobs": {"token_logprobs": values}, "token_ids": token_ids}


def write_trace():
    own = "marlin" if arguments.fault == "idle" else "void nybble::cuda::strip<1>()"
    calls = [("cuda_runtime", "cudaLaunchKernel", 1), ("kernel", own, 1), ("cpu_op", "nybble::linear", 1)]
    calls += [("cuda_runtime", "cudaGraphLaunch", 2), *(("kernel", name, 2) for name in (own, own, "flash"))]
    events = [{"cat": kind, "name": name, "args": {"correlation": call}} for kind, name, call in calls]
    folder = Path(json.loads(arguments.profiler_config)["torch_profiler_dir"])
    (folder / "rank0.1.pt.trace.json.gz").write_bytes(
        gzip.compress(json.dumps({"traceEvents": events}).encode())
    )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "stand-in"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        os.write(1, f"{json.dumps(request)}\n".encode())  # in one piece, among threads
        if self.path == "/stop_profile":
            write_trace()
        if request.get("stream"):
            self.stream(request)
        elif "logprobs" in request:
            self.reply(
                json.dumps({"choices": [choice(request, index) for index in range(len(request["prompt"]))]})
            )
        else:
            self.reply("")

    def stream(self, request):
        tokens = request["max_tokens"] - (arguments.fault == "short")
        events = [{"choices": [{"text": "a"}]}] * tokens + [{"usage": {"completion_tokens": tokens}}]
        self.reply("".join(f"data: {event}\n\n" for event in [*map(json.dumps, events), "[DONE]"]))

    def log_message(self, *message):
        pass


if arguments.fault == "crash":
    sys.exit("out of memory")
print(
    json.dumps({"process": os.getpid(), "host": arguments.host, "quiet": os.environ["VLLM_NO_USAGE_STATS"]})
)
if arguments.quantization == "nybble" and arguments.fault != "fallback":
    print("nybble runs MoE()")
sys.stdout.flush()
ThreadingHTTPServer((arguments.host, int(arguments.port)), Handler).serve_forever()

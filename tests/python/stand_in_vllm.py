"""A program with vLLM's `--version` and `serve`, whose replies are made up. `--fault` makes it misbehave."""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--version", action="version", version="0.99.0")
for flag in ("--host", "--port", "--quantization", "--fault"):
    parser.add_argument(flag)
arguments, _ = parser.parse_known_args()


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

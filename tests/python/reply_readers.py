"""Each format's reader of free replies, and replies to give it."""

import re

from nybble._text.codec import TextCodec
from nybble._text.reply import ReplyStart, merge
from reply_formats import FUNCTIONS, TOKENS, sections, write_call, write_format

CALLING = [name for name in TOKENS if name != "plain"]
OSLO = {"city": "Oslo", "days": 3}
WEATHER = ("weather", OSLO)
HERMES, CODER, GRANITE, LLAMA, HARMONY = (write_call(name, OSLO) for name in CALLING)
BODY = '{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}'
LONG = "A long line, é 😀.\n" * 20


class Model:
    """Its vocabulary has the format's tokens, and gains any run of bytes that a test cuts from a reply."""

    start = ReplyStart()

    def __init__(self, folder, name):
        self._open(write_format(folder, name), TOKENS[name])

    def _open(self, folder, markers):
        codec = TextCodec(folder, 1000)
        self.format = codec.format
        self._markers = {token: codec.tokenizer.token_id(token) for token in markers}
        self._pieces = {}
        spell = codec.tokenizer.token_bytes
        codec.tokenizer.token_bytes = lambda token: self._pieces.get(token) or spell(token)

    def tokens(self, reply, size):
        for text in re.split(f"({'|'.join(map(re.escape, self._markers))})", reply):
            if text in self._markers:
                yield self._markers[text]
                continue
            data, start = text.encode(), 0
            while start < len(data):
                self._pieces[1000] = data[start : start + size()]
                start += len(self._pieces[1000])
                yield 1000

    def parts(self, reply, size=lambda: 1 << 30, functions=FUNCTIONS, ends=True):
        parser = self.format.parser(self.start, functions, skip_special_tokens=True)
        parts = [part for token in self.tokens(reply, size) for part in parser.push(token)]
        return merge(parts + parser.finish() if ends else parts)

    def read(self, reply, functions=FUNCTIONS):
        """(reasoning, answer, calls), after checking that a byte at a time gives the same."""
        parts = self.parts(reply, functions=functions)
        assert parts == self.parts(reply, lambda: 1, functions)
        return sections(parts)

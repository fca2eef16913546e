"""Completes prompts with an engine in this process."""

from collections.abc import Sequence
from typing import Any

from nybble import _core
from nybble._core import Error
from nybble._eval.completion import Job, Reply
from nybble._eval.model import LocalModel
from nybble._text.detokenizer import TextStream
from nybble._text.scanner import Scanner

# Python handles Ctrl-C only between waits.
_WAIT_SECONDS = 0.1


class LocalCompleter:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    def complete(self, job: Job) -> tuple[list[Reply], dict[str, Any]]:
        codec = self._model.codec
        prompts = [codec.encode(prompt) for prompt in job.prompts]
        context = max(len(prompt.token_ids) for prompt in prompts) + job.max_tokens
        description = self._model.describe(context)
        # Not the checkpoint's defaults, whose penalties would change the answers.
        greedy = _core.SamplingParameters(max_tokens=job.max_tokens, temperature=0)
        readers = [_Reader(codec.stream_after(prompt), job.stop_strings) for prompt in prompts]
        with self._model.load(context, max_num_seqs=job.concurrency, enable_prefix_caching=True) as engine:
            requests = engine.add_requests([(prompt.token_ids, greedy) for prompt in prompts])
            unfinished = dict(zip(requests, readers, strict=True))
            # All are read as they arrive, or a request would run on past its stop string.
            while unfinished:
                for output in engine.take_outputs(_WAIT_SECONDS):
                    if output.request in unfinished and unfinished[output.request].read(output):
                        engine.cancel(output.request)
                        del unfinished[output.request]
                        job.progress(len(readers) - len(unfinished), len(readers))
        return [reader.reply for reader in readers], description


class _Reader:
    def __init__(self, text: TextStream, stop_strings: Sequence[str]) -> None:
        self.reply = Reply()
        self._text = text
        self._scanner = Scanner(stop_strings)

    def read(self, output: _core.RequestOutput) -> bool:
        """Whether the reply is complete."""
        if output.finish_reason == "error":
            raise Error(output.error)
        has_end_token = output.finish_reason == "stop"
        for token in output.tokens[:-1] if has_end_token else output.tokens:
            self.reply.tokens += 1
            text, stop_string, _ = self._scanner.push(self._text.push(token))
            self.reply.text += text
            if stop_string:
                return True
        if output.finish_reason:
            self.reply.tokens += has_end_token
            self.reply.text += self._scanner.flush() + self._text.finish()
            self.reply.is_cut = not has_end_token
        return bool(output.finish_reason)

"""The model being served, and the steps that all routes take with it."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from nybble import _core
from nybble._constraints.compiler import GrammarCompiler
from nybble._sampling import GenerationDefaults, Sampling
from nybble._server import limits
from nybble._server.bodies import BodyReader
from nybble._server.budget import Budget
from nybble._server.choice import Choice
from nybble._server.dispatcher import Dispatcher
from nybble._server.errors import ApiError, too_long
from nybble._server.exchange import Exchange
from nybble._server.fields import SamplingFields
from nybble._server.metrics import Metrics
from nybble._server.workers import Workers
from nybble._text.codec import TextCodec
from nybble._text.formats.base import Variables
from nybble._text.reply import PlainParser, ReplyParser
from nybble._text.tokenizer import LONG_TEXT_CHARACTERS

_Result = TypeVar("_Result")

# sglang-router writes "unknown" into a request that names no model.
_MISSING_NAMES = ("", "unknown")
# Up to these, prompts are built on the event loop, which costs less than the trip to a thread.
_QUICK_SEQUENCES = 4
_QUICK_BODY_BYTES = 64 << 10
# Estimates of memory, here and in the engine.
_BYTES_PER_CHOICE = 4096
_BYTES_PER_LISTED_TOKEN = 40  # Choices share the list of their prompt.
_BYTES_PER_COPIED_TOKEN = 12
_BYTES_PER_SETTING = 16  # A stop token, a bias, or a token of a bad word.
_BYTES_PER_SCORED_TOKEN = 48
_BYTES_PER_LIKELY_TOKEN = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServedModel:
    """All that is known before the weights load."""

    names: Sequence[str]  # Replies give the first.
    location: str
    tokenizer_location: str
    vocabulary: int
    codec: TextCodec
    defaults: GenerationDefaults
    variables: Variables  # For the chat template, unless a request gives its own.


class Service:
    def __init__(
        self, model: ServedModel, engine: _core.Engine, max_sequences: int, seed: int | None = None
    ) -> None:
        """`seed` makes the seeds of the requests that bring none."""
        self.model = model
        self.name = model.names[0]
        self.codec = model.codec
        self.engine = engine
        self.max_model_len = engine.max_model_len
        self.started_at = int(time.time())
        self.metrics = Metrics(engine, self.name)
        self.max_sequences = max_sequences
        self.rests = asyncio.Lock()  # For `Pace`.
        self.memory = Budget(limits.OPEN_REQUEST_BYTES, "the open requests")
        self.bodies = BodyReader(self.rests)
        self.workers = Workers()
        self.grammars = GrammarCompiler(self.codec, model.vocabulary)
        self.dispatcher = Dispatcher(engine, self.metrics, max_sequences, self.rests, seed)
        end_of_turn = self.codec.end_of_turn() if self.codec.has_tokenizer else []
        self.end_of_turn = [token for token in end_of_turn if token < model.vocabulary]

    def check_name(self, name: str, *, may_be_missing: bool = True) -> None:
        if name not in self.model.names and not (may_be_missing and name in _MISSING_NAMES):
            message = f"this server has the model '{self.name}', and not '{name}'"
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def prepare(
        self,
        exchange: Exchange,
        work: Callable[[], _Result],
        prompts: Sequence[str | list[int]],
        n: int = 1,
        *,
        may_be_quick: bool = True,
    ) -> _Result:
        """Does `work` on these plain prompts, on a thread unless it is sure to be quick."""
        _check_count(len(prompts) * n)
        if (
            may_be_quick
            and len(prompts) * n <= _QUICK_SEQUENCES
            and exchange.body_bytes <= _QUICK_BODY_BYTES
            and sum([len(prompt) for prompt in prompts if isinstance(prompt, str)]) < LONG_TEXT_CHARACTERS
        ):
            return work()
        return await self.workers.run(work, exchange)

    def encode(
        self, prompts: Sequence[str | list[int]], n: int, *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Stops at the first that passes a limit, and starts with the longest, which most likely does."""
        encoded: list[list[int]] = [[]] * len(prompts)
        total = 0
        for index, prompt in sorted(enumerate(prompts), key=lambda entry: -len(entry[1])):
            if isinstance(prompt, str):
                prompt = self.codec.token_ids(prompt, add_special_tokens=add_special_tokens)
            encoded[index] = prompt
            total += len(prompt) * n
            self._check_lengths(len(prompt), total)
        return encoded

    def choices(
        self,
        prompts: Sequence[list[int]],
        fields: SamplingFields,
        sampling: Sampling,
        *,
        default_max_tokens: int | None = None,
        chat_parser: Callable[[], ReplyParser] | None = None,
        single_call: bool = False,
    ) -> list[Choice]:
        """`n` for each prompt, in that order."""
        self._check_sizes(prompts, fields.n, sampling.prompt_logprobs)
        stop_strings = fields.stop_strings()
        if stop_strings and not self.codec.has_tokenizer:
            raise ApiError("stop needs a tokenizer, and this server has none", "stop")
        end_tokens = self.end_of_turn if chat_parser else ()

        def resolve(index: int) -> _core.SamplingParameters:
            return self.model.defaults.resolve(
                self._for_choice(sampling, index), default_max_tokens, end_tokens
            )

        parameters = [resolve(0)] * fields.n if sampling.seed is None else [*map(resolve, range(fields.n))]
        continuation = partial(self.codec.continuation, skip_special_tokens=fields.skip_special_tokens)
        bytes_per_choice, bytes_per_token = _starting_bytes(fields.n, sampling)
        return [
            Choice(
                index,
                prompt,
                settings,
                chat_parser() if chat_parser else PlainParser(continuation(prompt)),
                stop_strings=stop_strings,
                keeps_stop_string=fields.include_stop_str_in_output,
                single_call=single_call,
                prompt_only=sampling.max_tokens == 0,
                starting_bytes=bytes_per_choice + len(prompt) * bytes_per_token,
            )
            for index, (prompt, settings) in enumerate(itertools.product(prompts, parameters))
        ]

    def _for_choice(self, sampling: Sampling, index: int) -> Sampling:
        if sampling.max_tokens is not None and not 0 < sampling.max_tokens <= self.max_model_len:
            max_tokens = min(max(sampling.max_tokens, 1), self.max_model_len)
            sampling = dataclasses.replace(sampling, max_tokens=max_tokens)
        return sampling.for_choice(index)

    def _check_sizes(self, prompts: Sequence[list[int]], n: int, prompt_logprobs: int | None) -> None:
        _check_count(len(prompts) * n)
        lengths = [len(prompt) for prompt in prompts]
        if not lengths or min(lengths) == 0:
            raise ApiError("the prompt is empty")
        total = sum(lengths) * n
        self._check_lengths(max(lengths), total)
        if prompt_logprobs and total * (prompt_logprobs + 1) > limits.PROMPT_LOGPROBS:
            raise ApiError(
                f"the prompts, times n, have {total} tokens to score, and with {prompt_logprobs} others "
                f"for each that passes the limit of {limits.PROMPT_LOGPROBS} log-probabilities"
            )

    def _check_lengths(self, longest: int, total: int) -> None:
        if longest >= self.max_model_len:
            raise too_long(longest, self.max_model_len)
        if total > limits.PROMPT_TOKENS:
            raise ApiError(f"the prompts, times n, have more than the limit of {limits.PROMPT_TOKENS} tokens")


def _starting_bytes(n: int, sampling: Sampling) -> tuple[int, int]:
    """What each choice takes, and each token of its prompt."""
    per_token = _BYTES_PER_COPIED_TOKEN + _BYTES_PER_LISTED_TOKEN // n
    if sampling.prompt_logprobs is not None:
        per_token += _BYTES_PER_SCORED_TOKEN + _BYTES_PER_LIKELY_TOKEN * sampling.prompt_logprobs
    settings = len(sampling.stop_token_ids or ()) + len(sampling.logit_bias or ())
    settings += sum(map(len, sampling.bad_words))
    matcher = sampling.grammar.sequence_bytes if sampling.grammar else 0
    return _BYTES_PER_CHOICE + settings * _BYTES_PER_SETTING + matcher, per_token


def _check_count(sequences: int) -> None:
    if sequences > limits.SEQUENCES:
        raise ApiError(f"the prompts, times n, are more than the limit of {limits.SEQUENCES} sequences")

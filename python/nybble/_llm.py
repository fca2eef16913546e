"""The Python interface to the engine."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from nybble import _arguments, _options
from nybble._call import Call, Items, split_conversations, split_prompts
from nybble._checkpoint import Checkpoint
from nybble._collector import Event
from nybble._completion import Completion
from nybble._core import Error
from nybble._generator import TextGenerator
from nybble._prompters import chat_prompter, plain_prompter
from nybble._settings import SamplingParams
from nybble._terminal import progress_bar

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    from typing_extensions import Self, Unpack

OnePrompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
ForEach: TypeAlias = SamplingParams | Sequence[SamplingParams | None] | None


class ChatKeywords(SamplingParams, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool


class LLM:
    """A loaded model. Threads may share it. Its memory is freed by `close`, or with it.

    Args:
        model: A folder, a Hugging Face id or, with `load_format="dummy"`, the name of a built-in config.
        device: "auto" (the GPU if there is one), "cuda", "cpu", or "reference" (slow and exact).
        quantize: "nvfp4", "mxfp4" or "fp8", to quantise plain experts and projections as they load.
        kv_cache_dtype: "auto", "bf16", "fp8_e4m3", "fp8_e5m2", "mxfp8", "nvfp4" or "fp4_mx_block16".
        quantize_attention: The same for attention's projections, or "bf16" to leave them. By default they
            follow `quantize`, but take "fp8" beside FP4 experts.
        quantize_head: The same as `quantize`, for the output head.
        activations: What a GPU may round activations to: "bf16", "fp8" or "fp4". "auto" follows the
            checkpoint, where that is faster.
        fuse: False runs the norms, q, k, v, RoPE, a dense activation and mHC's halves apart.
        load_format: "auto", or "dummy" to generate weights from the config alone.
        tensor_parallel_size: How many GPUs to split the model among. Each but the first gets a process,
            which ends with the `LLM`.
        enable_expert_parallel: Give each of them whole experts, instead of a part of every one.
        offload_experts: Keep the experts that do not fit in host memory.
        expert_cache_size: Offload every layer, and cache this many experts instead of as many as fit.
        max_model_len: The most tokens of a prompt and its output together.
        max_num_batched_tokens: The most tokens in one step. Hopper's default is higher for a lone prompt.
        max_num_seqs: The most prompts that run at once. Others wait.
        gpu_memory_utilization: The share of the device's free memory that may be used.
        kernels: Forces a kernel for an operation, by the names that `nybble plan` shows.
        enable_prefix_caching: Reuse the KV pages of prompts that start alike. A repeated prompt's logits may
            then differ by rounding.
        enforce_eager: Use no CUDA graphs.
        speculative_config: Such as `{"method": "mtp", "num_speculative_tokens": 2}`, to draft tokens and
            verify them in one step. The other methods are "eagle3", with its "model", and "ngram", which is
            prompt lookup. The output is the same, up to rounding.
        revision: A branch, tag or commit of a Hugging Face model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        quantize: str | None = None,
        kv_cache_dtype: str = "auto",
        *,
        quantize_attention: str | None = None,
        quantize_head: str | None = None,
        activations: str = "auto",
        fuse: bool = True,
        load_format: str = "auto",
        tensor_parallel_size: int | None = None,
        enable_expert_parallel: bool = False,
        offload_experts: bool = False,
        expert_cache_size: int | None = None,
        max_model_len: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int | None = None,
        gpu_memory_utilization: float | None = None,
        kernels: Mapping[str, str] | None = None,
        enable_prefix_caching: bool = False,
        enforce_eager: bool = False,
        speculative_config: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _options.TABLE}
        options = _options.for_engine(given)
        checkpoint = Checkpoint(model, **given)
        self._loaded: TextGenerator | None = TextGenerator(checkpoint, checkpoint.open_text(), options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory now. Calls that are under way, and later ones, raise `Error`."""
        generator, self._loaded = self._loaded, None
        if generator:
            generator.close()

    @overload
    def generate(  # type: ignore[overload-overlap]  # A str is also a Sequence[str].
        self,
        prompts: OnePrompt,
        sampling_params: SamplingParams | None = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[SamplingParams],
    ) -> Completion: ...
    @overload
    def generate(
        self,
        prompts: Sequence[OnePrompt],
        sampling_params: ForEach = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[SamplingParams],
    ) -> list[Completion]: ...
    def generate(
        self,
        prompts: Any,
        sampling_params: ForEach = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[SamplingParams],
    ) -> Completion | list[Completion]:
        """Continues one prompt, text or token ids, or a list of them in one batch. No chat template is used.

        Args:
            sampling_params: A dict of the keywords below, or a list with one for each prompt. What it sets
                takes the place of a keyword.
            use_tqdm: Whether a list of prompts shows a progress bar, if standard error is a terminal.

        Keyword Args:
            max_tokens: By default the checkpoint's max_new_tokens, or else 256.
            min_tokens: No token that would end the output is drawn before it has this many.
            temperature: 0 is greedy. By default the checkpoint's, or 0 if it does not sample.
            top_k: 0 keeps every token. By default the checkpoint's.
            top_p: 1 keeps every token. By default the checkpoint's.
            min_p: Drops tokens below this share of the best's probability. By default the checkpoint's.
            repetition_penalty: Above 1 discourages tokens seen so far. By default the checkpoint's.
            presence_penalty: Subtracted from the logits of tokens in the output. From -2 to 2.
            frequency_penalty: The same, for each time that they occur.
            logit_bias: Added to the logits, by token id. From -100 to 100.
            seed: Makes sampling repeatable.
            n: How many outputs each prompt gets, in its result's `outputs`. Above 1 it asks for sampling.
            stop: A string, or a list of them, at which the text ends.
            include_stop_str_in_output: Whether the text keeps that string.
            stop_token_ids: Tokens that end the output, besides the model's own end tokens.
            ignore_eos: Whether to carry on past the model's own end tokens.
            logprobs: Report each output token's log-probability, and this many likeliest tokens, up to 20.
            prompt_logprobs: The same for the prompt.
            bad_words: Words that are never completed, in their usual tokens.
            structured_outputs: What the output must be: `{"json": schema}` with a JSON Schema or a pydantic
                model, `{"json_object": True}`, `{"regex": pattern}`, `{"choice": texts}` or
                `{"grammar": text}`. In a chat it holds the answer, and reasoning stays free.
        """
        return _run(self._plain_call(split_prompts(prompts), sampling_params, keywords), use_tqdm)

    @overload
    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[ChatKeywords],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        sampling_params: ForEach = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[ChatKeywords],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        sampling_params: ForEach = None,
        *,
        use_tqdm: bool = True,
        **keywords: Unpack[ChatKeywords],
    ) -> Completion | list[Completion]:
        """The assistant's reply to messages such as `[{"role": "user", "content": "Hello"}]`.

        A list of such conversations is one batch, and gives a list. The arguments are those of `generate`,
        but by default the reply may fill the context.

        Keyword Args:
            tools: Functions that the model may call, in OpenAI's form. With a list, even an empty one, the
                reply comes apart into `reasoning`, `text` and `tool_calls`.
            tool_choice: "auto", "none", "required", or a named function as in OpenAI's chat.
            chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`.
            continue_final_message: Has the model go on with the last message, which is an assistant's.
        """
        return _run(self._chat_call(split_conversations(messages), sampling_params, keywords), use_tqdm)

    def stream(
        self,
        prompt: OnePrompt,
        sampling_params: SamplingParams | None = None,
        **keywords: Unpack[SamplingParams],
    ) -> Iterator[Completion]:
        """`generate` for one prompt, a token at a time. Dropping the iterator cancels the request."""
        call = self._plain_call(Items([prompt]), sampling_params, keywords)
        return call.generator.stream(call.only_job())

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **keywords: Unpack[ChatKeywords],
    ) -> Iterator[Completion]:
        """`chat` for one conversation, a token at a time. Dropping the iterator cancels the request."""
        call = self._chat_call(Items([messages]), sampling_params, keywords)
        return call.generator.stream(call.only_job())

    def logits(self, token_ids: Sequence[int]) -> npt.NDArray[np.float32]:
        """The logits after each token, as [tokens, vocabulary]. Needs no tokenizer files."""
        return self._generator.logits(_arguments.token_ids("token_ids", token_ids))

    @property
    def _generator(self) -> TextGenerator:
        if (generator := self._loaded) is None:
            raise Error("the LLM has been closed")
        return generator

    def _plain_call(self, items: Items, sampling_params: Any, keywords: Mapping[str, Any]) -> Call:
        generator = self._generator
        return Call(generator, plain_prompter(generator), items, sampling_params, keywords)

    def _chat_call(self, items: Items, sampling_params: Any, keywords: Mapping[str, Any]) -> Call:
        generator, sampling = self._generator, dict(keywords)
        prompter = chat_prompter(
            generator,
            tools=sampling.pop("tools", None),
            tool_choice=sampling.pop("tool_choice", None) or "auto",
            chat_template_kwargs=sampling.pop("chat_template_kwargs", None),
            continue_final_message=sampling.pop("continue_final_message", False),
        )
        return Call(generator, prompter, items, sampling_params, sampling)


def _run(call: Call, use_tqdm: bool) -> Completion | list[Completion]:
    # Bars from several threads would draw over each other.
    shows = use_tqdm and call.is_list and threading.current_thread() is threading.main_thread()
    events: SimpleQueue[Event] = SimpleQueue()
    submission = call.submit(events.put)
    try:
        with progress_bar("Generating", counts=True, is_wanted=shows) as progress:
            while call.finished < len(call.jobs):
                progress(call.finished, len(call.jobs))
                call.record(events.get())
    finally:
        submission.cancel()  # After Ctrl-C, even while a traceback keeps this frame alive.
    return call.result()

"""From one of a call's prompts or conversations to its jobs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from nybble import _arguments, _core
from nybble._core import Error
from nybble._generator import TextGenerator
from nybble._jobs import Job
from nybble._settings import Settings
from nybble._text.codec import Prompt
from nybble._text.rules import ReplyRules

# Gives the `n` jobs of one prompt or conversation.
Prompter: TypeAlias = Callable[[Any, Settings], list[Job]]


def plain_prompter(generator: TextGenerator) -> Prompter:
    def jobs(item: Any, settings: Settings) -> list[Job]:
        if isinstance(item, str):
            prompt = generator.codec.encode(item)
        else:
            prompt = Prompt(_arguments.token_ids("a prompt that is not text", item))
        grammar = generator.compiler.compile(settings.answer) if settings.answer else None
        return _jobs(generator, prompt, settings, grammar)

    return jobs


def chat_prompter(
    generator: TextGenerator,
    *,
    tools: Any,
    tool_choice: Any,
    chat_template_kwargs: Any,
    continue_final_message: Any,
) -> Prompter:
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise Error(f"chat_template_kwargs must be a dict, not {type(chat_template_kwargs).__name__}")
    codec, variables = generator.codec, dict(chat_template_kwargs or {})
    is_open = _arguments.flag("continue_final_message", continue_final_message)
    toolset = None
    if tools is not None or tool_choice != "auto":
        from nybble._toolset import Toolset  # It brings in the server, which is slow to import.

        toolset = Toolset(codec, generator.compiler, tools, tool_choice)
        variables = toolset.variables(variables)

    def jobs(messages: Any, settings: Settings) -> list[Job]:
        messages = _arguments.messages(messages)
        shown = codec.format.answer_variables(settings.answer) if codec.format else {}
        prompt = codec.encode_chat(messages, {**shown, **variables}, continue_final_message=is_open)
        if toolset:
            grammar, new_parser = toolset.plan_reply(messages, prompt.start, settings.answer)
            return [
                replace(job, new_parser=new_parser, single_call=toolset.is_single)
                for job in _jobs(generator, prompt, settings, grammar)
            ]
        grammar = None
        if settings.answer and codec.format:
            whole_reply = codec.format.grammar(prompt.start, ReplyRules(answer=settings.answer))
            grammar = generator.compiler.compile(whole_reply)
        return _jobs(generator, prompt, settings, grammar)

    return jobs


def _jobs(
    generator: TextGenerator, prompt: Prompt, settings: Settings, grammar: _core.Grammar | None
) -> list[Job]:
    sampling = replace(settings.sampling, grammar=grammar)
    return [
        replace(
            generator.job(prompt, sampling.for_choice(index)),
            stop_strings=settings.stop_strings,
            keeps_stop_string=settings.keeps_stop_string,
        )
        for index in range(settings.n)
    ]

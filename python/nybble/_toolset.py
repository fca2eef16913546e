"""The tools of an `LLM.chat`, which are read, shown and enforced by the server's own code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nybble import _arguments, _core
from nybble._constraints.compiler import GrammarCompiler
from nybble._constraints.kinds import Constraint
from nybble._core import Error
from nybble._server.apis.openai import ConversationFields, function_tool
from nybble._server.bodies import convert
from nybble._server.conversation.extras import own_tools
from nybble._server.conversation.form import Thinking
from nybble._server.conversation.prompt import template_variables
from nybble._server.conversation.rules import plan_reply
from nybble._server.errors import ApiError
from nybble._text.codec import TextCodec
from nybble._text.reply import ReplyParser, ReplyStart


class Toolset:
    def __init__(self, codec: TextCodec, compiler: GrammarCompiler, tools: Any, tool_choice: Any) -> None:
        if codec.format is None:
            raise Error("tools need a chat template, and the model has none")
        self._format = codec.format
        self._compiler = compiler
        listed = [] if tools is None else _arguments.as_list("tools", tools)
        with _plain_errors():
            fields = convert({"tools": listed, "tool_choice": tool_choice}, ConversationFields)
            functions = [function_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools)]
            self._conversation = fields.conversation(
                [], functions, answer=None, thinking=Thinking(), verbosity=None
            )
        self.is_single = self._conversation.tool_choice.is_single

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """For the template: those `given`, and the tools."""
        with _plain_errors():
            return template_variables(replace(self._conversation, variables=given), self._format, {})

    def plan_reply(
        self, messages: Sequence[Mapping[str, Any]], start: ReplyStart, answer: Constraint | None
    ) -> tuple[_core.Grammar | None, Callable[[], ReplyParser]]:
        with _plain_errors():
            tools = [*self._conversation.tools, *own_tools(messages, self._format)]
            conversation = replace(self._conversation, answer=answer, tools=tools)
            return plan_reply(self._format, self._compiler, conversation, start, skip_special_tokens=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise Error(error.message) from None

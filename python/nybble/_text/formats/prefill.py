"""An assistant's turn that the client has begun, and that the model is to go on with."""

import secrets
from collections.abc import Callable

from nybble._core import Error
from nybble._text.formats.history import Message, calls_of, text_of_content
from nybble._text.markup import PromptText
from nybble._text.parsing.tags import CLOSE_REASONING, OPEN_REASONING
from nybble._text.reply import ReplyStart


def start_within(message: Message) -> ReplyStart:
    if message["role"] != "assistant":
        raise Error(f"only an assistant's message can be continued, and the last is a {message['role']}'s")
    if calls_of(message):
        raise Error("the last message has tool calls, so it cannot be continued: send their results")
    content = text_of_content(message)
    if content.lstrip().startswith(OPEN_REASONING):
        reasoning, close, answer = content.partition(OPEN_REASONING)[2].partition(CLOSE_REASONING)
        if close:
            return ReplyStart("answer", answer.lstrip("\n"), is_prefilled=True)
        return ReplyStart("reasoning", reasoning.removeprefix("\n"), is_prefilled=True)
    if not content and (thought := message.get("reasoning_content") or message.get("thinking")):
        return ReplyStart("reasoning", str(thought), is_prefilled=True)
    return ReplyStart("answer", content, is_prefilled=True)


def up_to_end_of_answer(message: Message, render: Callable[[Message], PromptText], gap: str) -> PromptText:
    """The prompt that `render` makes of the message, less whatever closes the turn.

    `gap` stands between the reasoning and the answer.
    """
    content = text_of_content(message)
    if content.lstrip().startswith(OPEN_REASONING) and content.rstrip("\n").endswith(CLOSE_REASONING):
        content = content.rstrip("\n") + gap
    # It also keeps a template from trimming the answer's end, which the client will join the reply to.
    end = secrets.token_hex(16)
    text = render({**message, "content": content + end})
    size = text.find(end)
    if size < 0:
        raise Error("the chat template leaves out the last message, so it cannot be continued")
    return PromptText(text[:size], [span for span in text.own_spans if span[1] <= size])

"""A small tokenizer with DeepSeek-V4's kinds of token, and calls as that model writes them."""

import json

from tokenizers import AddedToken, Tokenizer, normalizers

from text_files import write_byte_tokenizer

D = "\uff5cDSML\uff5c"


def token(name):
    return f"<\uff5c{name}\uff5c>"


BEGIN, END = token("begin\u2581of\u2581sentence"), token("end\u2581of\u2581sentence")
USER, ASSISTANT, REMINDER = token("User"), token("Assistant"), token("latest_reminder")
OPEN_BLOCK, CLOSE_BLOCK = f"<{D}tool_calls>", f"</{D}tool_calls>"
CLOSE_INVOKE, CLOSE_PARAMETER = f"</{D}invoke>", f"</{D}parameter>"
# As in the published tokenizer, these are not special. The prompts never use the last four.
ADDED = (
    *(USER, ASSISTANT, REMINDER, "<think>", "</think>", D),
    *map(token, ("action", "query", "authority", "domain", "title", "read_url")),
    *("<dsml:", "</dsml:", "<\uff5c/table>\uff5c", "<|EOT|>"),
)


def write_deepseek_tokenizer(folder, added=ADDED, **config):
    write_byte_tokenizer(folder, (BEGIN, END), **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_parameter(key, text, is_string=True):
    return f'<{D}parameter name="{key}" string="{json.dumps(is_string)}">{text}{CLOSE_PARAMETER}'


def write_invoke(arguments, name="weather"):
    """`arguments` is a dict, or the text between the tags."""
    if isinstance(arguments, dict):
        arguments = "\n".join(
            write_parameter(key, value)
            if isinstance(value, str)
            else write_parameter(key, json.dumps(value, ensure_ascii=False), is_string=False)
            for key, value in arguments.items()
        )
    return f'<{D}invoke name="{name}">\n{arguments}\n{CLOSE_INVOKE}'


def write_block(*calls, name="weather"):
    """With the empty line before it."""
    return "\n".join([f"\n\n{OPEN_BLOCK}", *(write_invoke(call, name) for call in calls), CLOSE_BLOCK])

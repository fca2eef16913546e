"""Reply formats: how a family of models is shown a conversation, and how its replies are read.

A new format is one file here with a subclass of `TemplateFormat`, and one entry in `_FORMATS`.
"""

from nybble._files import Snapshot
from nybble._text.chat_template import ChatTemplate
from nybble._text.formats.base import ReplyFormat, TemplateFormat
from nybble._text.formats.deepseek import DeepSeek, DeepSeekTemplate
from nybble._text.formats.granite import Granite
from nybble._text.formats.harmony import Harmony
from nybble._text.formats.hermes import Hermes
from nybble._text.formats.llama import Llama
from nybble._text.formats.plain import Plain
from nybble._text.formats.qwen_coder import QwenCoder
from nybble._text.tokenizer import Tokenizer

# The first that matches a model is its format.
_FORMATS: tuple[type[TemplateFormat], ...] = (
    Harmony,
    DeepSeekTemplate,
    Granite,
    QwenCoder,
    Hermes,
    Llama,
    Plain,
)


def find_format(tokenizer: Tokenizer, template: ChatTemplate | None, model: Snapshot) -> ReplyFormat | None:
    """None if the model cannot chat. `model` has its config.json."""
    if template:
        return next(kind for kind in _FORMATS if kind.matches(tokenizer, template.source))(
            tokenizer, template
        )
    return DeepSeek(tokenizer, model.optional_json("config.json")) if DeepSeek.matches(tokenizer) else None

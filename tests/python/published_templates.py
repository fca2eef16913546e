"""The published chat templates, each with a small tokenizer."""

from tokenizers import AddedToken, Tokenizer

from deepseek_text import write_deepseek_tokenizer
from reply_formats import write_format
from text_files import write_byte_tokenizer

# The format and the file of each. Llama's licence keeps its template out of the shared folder.
MODELS = {
    "qwen3": ("hermes", "templates/qwen3.jinja"),
    "thinking": ("hermes", "templates/qwen3-thinking-2507.jinja"),  # Also Qwen3-Next Thinking's.
    "coder": ("coder", "templates/qwen3-coder.jinja"),
    "qwen3.5": ("coder", "configs/Qwen--Qwen3.5-35B-A3B/chat_template.jinja"),
    "qwen3.6": ("coder", "configs/Qwen--Qwen3.6-35B-A3B/chat_template.jinja"),
    "granite": ("granite", "templates/granite-3.1.jinja"),
    "gpt-oss": ("harmony", "templates/gpt-oss.jinja"),
    "llama": ("llama", None),
}
_QWEN_CONTROL = ("<|endoftext|>", "<|vision_start|>", "<|image_pad|>", "<|im_start|>", "<|im_end|>")
_QWEN_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]


def write_qwen_tokenizer(folder, template):
    """As in Qwen's own, the tags have tokens that are not special."""
    write_byte_tokenizer(folder, _QWEN_CONTROL, chat_template=template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _QWEN_TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_published(folder, model, shared_dir):
    if model == "deepseek-v4":  # It has no template.
        return write_deepseek_tokenizer(folder)
    name, file = MODELS[model]
    template = file and (shared_dir / file).read_text()
    is_qwen = name in ("hermes", "coder")
    return write_qwen_tokenizer(folder, template) if is_qwen else write_format(folder, name, template)

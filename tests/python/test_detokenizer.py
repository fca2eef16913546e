import pytest
from hypothesis import given
from hypothesis import strategies as st

from nybble._text.codec import Prompt, TextCodec
from nybble._text.detokenizer import Detokenizer
from nybble._text.tokenizer import Tokenizer
from text_files import write_byte_tokenizer, write_sentencepiece_tokenizer

TEXT = st.text(st.sampled_from("ab  \n") | st.characters(codec="utf-8", exclude_characters="\ufffd▁<"))
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>")


@pytest.fixture(scope="module", params=[write_byte_tokenizer, write_sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces(stream, token_ids):
    return [*map(stream.push, token_ids), stream.finish()]


@given(TEXT)
def test_pieces_add_up_to_the_text(tokenizer, text):
    assert "".join(pieces(Detokenizer(tokenizer), encode(tokenizer, text))) == text


@given(TEXT.filter(bool), TEXT)
def test_output_continues_the_prompt_with_its_spaces(tokenizer, start, rest):
    prompt = encode(tokenizer, start)
    output = encode(tokenizer, start + rest)[len(prompt) :]
    assert "".join(pieces(Detokenizer(tokenizer, prompt), output)) == rest


def test_a_character_comes_whole_and_as_soon_as_it_can(tokenizer):
    assert pieces(Detokenizer(tokenizer), encode(tokenizer, "a😀b"))[-7:] == ["a", "", "", "", "😀", "b", ""]


def test_a_character_cut_by_the_token_limit_is_left_out(tokenizer):
    assert "".join(pieces(Detokenizer(tokenizer), encode(tokenizer, "a😀")[:-1])) == "a"


def test_ids_beyond_the_tokenizer_give_no_text_and_lose_no_space(tokenizer):
    token_ids = encode(tokenizer, "a b")
    token_ids.insert(-2, 100_000)
    assert "".join(pieces(Detokenizer(tokenizer), token_ids)) == "a b"


@pytest.fixture
def harmony(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}|{{ m.thinking }}|{{ m.content }}]{% endfor %}"
    return write_byte_tokenizer(tmp_path, HARMONY_TOKENS, chat_template=template)


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (
            "<|channel|>analysis<|message|>Sum é.<|end|><|start|>assistant<|channel|>final<|message|>4",
            "<think>\nSum é.\n</think>\n\n4",
        ),
        ("<|channel|>final<|message|>An analysis", "An analysis"),
        ("<|channel|>analysis<|message|>Cut sh", "<think>\nCut sh"),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assis", "<think>\nHm\n</think>"),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", "{}"),
        ("No header at all", "No header at all"),
    ],
)
def test_gpt_oss_channels_are_readable(harmony, reply, shown):
    codec = TextCodec(harmony, max_tokens=1000)
    stream = codec.stream_after(Prompt([0], is_chat=True))
    assert "".join(pieces(stream, codec.encode(reply).token_ids)) == shown


def test_gpt_oss_reasoning_goes_back_to_the_template_apart_from_the_answer(harmony):
    text = "<think>\nSum.\n</think>\n\n4"
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    prompt = TextCodec(harmony, max_tokens=1000).encode_chat(messages, {})
    assert Tokenizer(harmony).decode(prompt.token_ids) == f"[user||{text}][assistant|Sum.|4]"

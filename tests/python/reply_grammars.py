"""Runs a reply format's grammars in llguidance alone, with no engine."""

import json

import llguidance

from nybble._constraints.kinds import JsonSchema, Lark, OneOf, Regex, literal
from nybble._constraints.schema import prepare_schema
from nybble._constraints.trial import regex_rules
from nybble._constraints.vocabulary import spell_tokens
from nybble._text.codec import TextCodec
from reply_formats import TEMPLATES, TOKENS, parse, sections
from text_files import write_byte_tokenizer

# Tokens that run from one part of a grammar into the next, as a real vocabulary's do.
_CROSSING = (b'"}}\n', b"}\n</", b">\n\n", b'>\n{"', b'": {"', b"\n\n", b"\n<", b">\n<", b".\n\n", b"}]")


class Model:
    bos_token_id = None
    crossing = _CROSSING

    def __init__(self, folder, name, *, has_tokens):
        """Without `has_tokens`, the format's tags are spelled a byte at a time."""
        write_byte_tokenizer(
            folder, (*TOKENS[name] * has_tokens, "<|last|>"), chat_template=TEMPLATES[name] + "</think>"
        )
        self._open(folder, "<|last|>")

    def _open(self, folder, last_token):
        """That one has the highest id, and ends a reply."""
        codec = TextCodec(folder, 1000)
        self.format, self._tokenizer = codec.format, codec.tokenizer
        self.eos_token_id = self._tokenizer.token_id(last_token)
        self.tokens = [*spell_tokens(self._tokenizer, self.eos_token_id + 1), *self.crossing]
        self._bytes = {token[0]: index for index, token in enumerate(self.tokens[:256])}
        self.tokens[self._bytes[0xFF]] = b""  # To llguidance, it starts a token of markup.
        spell = self._tokenizer.token_bytes
        self._tokenizer.token_bytes = lambda token: spell(token) or self.tokens[token]
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text):
        return [self._bytes[byte] for byte in text]

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")

    def matcher(self, start, rules):
        return self.matcher_of(self.format.grammar(start, rules))

    def matcher_of(self, constraint):
        grammars = list(_definitions("whole", constraint))
        matcher = llguidance.LLMatcher(self._vocabulary, json.dumps({"grammars": grammars}), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, start, rules, reply):
        return self.matches(self.matcher(start, rules), reply)

    def matches(self, matcher, text):
        matcher, tokens = matcher.deep_copy(), self.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def read(self, start, rules, reply):
        tokens = self.encode(reply) if isinstance(reply, str) else reply
        return sections(parse(self.format.constrained_parser(start, rules), tokens))

    def walk(self, matcher, generator, scraps, limit=1500):
        """A reply of random tokens, and of as much of each scrap as is allowed. None if it is too long."""
        matcher, tokens = matcher.deep_copy(), []
        while len(tokens) < limit:
            if matcher.is_accepting() and (matcher.is_stopped() or generator.random() < 0.06):
                return tokens
            wished = generator.choice(scraps)
            count = matcher.try_consume_tokens(wished)
            tokens += wished[:count]
            if not count and generator.random() < 0.5:
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                token = generator.choice(allowed)
                if token == self.eos_token_id:
                    return tokens
                assert matcher.consume_token(token), (matcher.get_error(), self.decode(tokens))
                tokens.append(token)
        return None


def _definitions(name, part):
    if isinstance(part, JsonSchema):
        yield {"name": name, "json_schema": prepare_schema(part)}
    elif isinstance(part, Lark):
        yield {"name": name, "lark_grammar": part.rules}
        for inner in part.parts.items():
            yield from _definitions(*inner)
    elif isinstance(part, Regex):
        yield {"name": name, "lark_grammar": regex_rules(part.pattern, part.ending, part.barred)}
    else:
        assert isinstance(part, OneOf)
        yield {"name": name, "lark_grammar": f"start: {' | '.join(map(literal, part.texts))}"}

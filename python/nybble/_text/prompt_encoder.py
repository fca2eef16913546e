"""Tokenises a chat prompt so that only the format's own spans give markup tokens."""

import bisect
import re
import secrets
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import cast

import tokenizers

from nybble._core import Error
from nybble._text.markup import PromptText, Span, pattern_of
from nybble._text.tokenizer import Tokenizer, encode_with_offsets

# These are for control even if the tokenizer does not call them special and the template does not use them.
# All but the first form are DeepSeek's.
_CONTROL_TOKEN = re.compile("<[|\uff5c].+[|\uff5c]>|<?\uff5c.+\uff5c|</?dsml:")


class PromptEncoder:
    """A prompt whose text spells no markup is tokenised once, by the checkpoint's tokenizer as it is."""

    def __init__(self, tokenizer: Tokenizer, format_markup: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._markup = {
            token_id: token
            for token_id, token in tokenizer.added_tokens.items()
            if token.content in tokenizer.possible_markup
            and (token.special or token.content in format_markup or _CONTROL_TOKEN.fullmatch(token.content))
        }
        self._ids = {token.content: token_id for token_id, token in self._markup.items()}
        self._pattern = pattern_of(self._ids)

    def encode(self, text: PromptText) -> list[int]:
        matches = (match for span in text.own_spans for match in self._pattern.finditer(text, *span))
        own = sorted({(match.start(), match.end(), self._ids[match[0]]) for match in matches})
        own_ids = [token_id for _, _, token_id in own]
        # Offsets make tokenising slower, and nearly every prompt can do without.
        if all(self._is_only_own(text, *entry) for entry in Counter(own_ids).items()):
            token_ids = self._tokenizer.encode(text, add_special_tokens=False)
            if [token_id for token_id in token_ids if token_id in self._markup] == own_ids:
                return token_ids
        return self._encode_by_offsets(text, own)

    def encode_as_text(self, text: str) -> list[int]:
        return self._aliased.encode(text, {})

    def _is_only_own(self, text: str, token_id: int, own_count: int) -> bool:
        token = self._markup[token_id]
        has_other_spellings = token.normalized and self._tokenizer.backend.normalizer is not None
        return not has_other_spellings and text.count(token.content) == own_count

    def _encode_by_offsets(self, text: str, own: list[tuple[int, int, int]]) -> list[int]:
        """`own` has the start, end and id of each markup token that the format spelled, in order."""
        encoding = encode_with_offsets(self._tokenizer.backend, text)
        token_ids: list[int] = encoding.ids
        ends = [end for _, end, _ in own]
        # Like transformers, leave as text a spelling that the tokenizer passed over, as `single_word` can.
        wanted: dict[Span, int] = {}
        is_ordinary = True
        for index, token_id in enumerate(token_ids):
            if token_id in self._markup:
                start, end = _span(encoding, index)
                place = bisect.bisect_right(ends, start)
                is_own = False
                while place < len(own) and own[place][0] < end:
                    wanted[own[place][:2]] = own[place][2]
                    is_own = is_own or own[place][2] == token_id
                    place += 1
                is_ordinary = is_ordinary and is_own
        return token_ids if is_ordinary else self._aliased.encode(text, wanted)

    @cached_property
    def _aliased(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self._tokenizer, self._markup)


class _AliasedTokenizer:
    """The same tokenizer, sharing its model, in which markup tokens answer only to secret names.

    The prompt is still tokenised whole, so stripping tokens and SentencePiece's leading space work as ever.
    """

    def __init__(self, tokenizer: Tokenizer, markup: Mapping[int, tokenizers.AddedToken]) -> None:
        original = tokenizer.backend
        self._markup = markup
        self._backend = tokenizers.Tokenizer(original.model)
        self._backend.normalizer = original.normalizer
        self._backend.pre_tokenizer = original.pre_tokenizer
        secret = secrets.token_hex(16)
        others = {
            token_id: token for token_id, token in tokenizer.added_tokens.items() if token_id not in markup
        }
        # The second kind matches in any company. The first, like its token, can depend on what is beside it.
        self._aliases = [
            {
                token_id: _alias(token, f"{secret}{token_id}{kind}", kind == "b")
                for token_id, token in markup.items()
            }
            for kind in "ab"
        ]
        self._original_ids: dict[int, int] = {}
        for tokens in (others, *self._aliases):
            self._backend.add_tokens(list(tokens.values()))
            self._original_ids |= {
                cast(int, self._backend.token_to_id(token.content)): token_id
                for token_id, token in tokens.items()
            }

    def encode(self, text: str, wanted: Mapping[Span, int]) -> list[int]:
        """`wanted` has the markup tokens, in order."""
        for aliases in self._aliases:
            parts, done = [], 0
            for (start, end), token_id in wanted.items():
                parts += [text[done:start], aliases[token_id].content]
                done = end
            token_ids, markup_count = self._encode("".join([*parts, text[done:]]))
            if markup_count == len(wanted):
                return token_ids
        raise Error("the prompt's text overlaps its markup, so the two cannot be told apart")

    def _encode(self, text: str) -> tuple[list[int], int]:
        encoding = encode_with_offsets(self._backend, text)
        token_ids, markup_count = [], 0
        for index, token_id in enumerate(encoding.ids):
            if token_id in self._original_ids:
                token_ids.append(self._original_ids[token_id])
                markup_count += token_ids[-1] in self._markup
            elif token_id in self._markup:
                token_ids += self._spelled_out(token_id, text[slice(*_span(encoding, index))])
            else:
                token_ids.append(token_id)
        return token_ids, markup_count

    def _spelled_out(self, token_id: int, text: str) -> list[int]:
        """The model's own vocabulary can hold a markup token too, and gives `<unk>` for what it lacks."""
        spelling, normalizer = self._markup[token_id].content, self._backend.normalizer
        if spelling not in (normalizer.normalize_str(text) if normalizer else text):
            return [token_id]
        return [piece.id for character in spelling for piece in self._backend.model.tokenize(character)]


def _span(encoding: tokenizers.Encoding, index: int) -> Span:
    return cast(Span, encoding.token_to_chars(index))


def _alias(token: tokenizers.AddedToken, name: str, always_matches: bool) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content[0] + name + token.content[-1],
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        single_word=token.single_word and not always_matches,
        normalized=token.normalized and not always_matches,
    )

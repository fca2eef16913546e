"""Constrained replies that reason between <think> tags, and mark their calls within the prose."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from nybble._constraints.kinds import Lark, literal
from nybble._text.constrained.json_arguments import JSON_ARGUMENTS, Arguments
from nybble._text.constrained.reader import ConstrainedReader, expect
from nybble._text.constrained.writer import ANYTHING, TEXT, GrammarWriter, either, exactly
from nybble._text.parsing.call import Call
from nybble._text.parsing.json_reader import DamagedError
from nybble._text.parsing.reader import CODE_CHARACTERS
from nybble._text.parsing.source import Waiting
from nybble._text.parsing.tags import CLOSE_REASONING, OPEN_REASONING
from nybble._text.reply import ReplyStart
from nybble._text.rules import ReplyRules
from nybble._text.tokenizer import Tokenizer

_AFTER_REASONING = "\n\n"
# After an opener in prose, these show that it is only spoken of.
_MENTIONS = (*"`\"',.)", *(f" {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"))
_LINE_BREAKS = re.compile("\n+")


@dataclass(frozen=True, kw_only=True)
class CallLayout:
    """A block is OPENER before CALL (comma CALL)* end CLOSER, and a call is `head` arguments `tail`."""

    openers: tuple[str, ...]
    needs_opener: bool = True  # In prose, a block that begins a line never does.
    before: str = ""
    head: Callable[[str], str]  # From the function's name.
    arguments: Arguments = JSON_ARGUMENTS
    tail: str
    comma: str = ""  # Without one, a block has one call.
    end: str = ""
    closer: str = ""  # Without one, a reply has one block.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer)))

    def bare_head(self, name: str) -> str:
        """How a block starts without its opener."""
        return self.before.lstrip() + self.head(name)


@dataclass(frozen=True)
class TaggedReply:
    """All that its grammar and its reader depend on."""

    tokenizer: Tokenizer
    layout: CallLayout
    rules: ReplyRules
    start: ReplyStart
    may_open_reasoning: bool

    @property
    def has_several_blocks(self) -> bool:
        return self.rules.allows_parallel_calls and bool(self.layout.closer)

    def grammar(self) -> Lark:
        grammar = GrammarWriter(self.tokenizer)
        reasoning = ""
        if self.start.section == "reasoning":
            reasoning = self._reasoning(grammar)
        elif self.may_open_reasoning:
            reasoning = f"({grammar.opening(OPEN_REASONING)} {self._reasoning(grammar)})?"
        return grammar.finish(f"{reasoning} {self._after_reasoning(grammar)}")

    def _reasoning(self, grammar: GrammarWriter) -> str:
        """It may hold drafts of calls, and any other tag that has a token and is not for control."""
        tags = {OPEN_REASONING, *self.layout.markers}
        tokens = [
            token_id
            for token_id, token in sorted(self.tokenizer.added_tokens.items())
            if token.content in self.tokenizer.possible_markup
            and (token.content in tags or not (token.special or token.content == CLOSE_REASONING))
            and token.content != self.tokenizer.special_tokens.get("eos_token")
        ]
        reasoning = grammar.free_text(tokens, CLOSE_REASONING, self.rules.reasoning_budget)
        return f"{reasoning} {literal(_AFTER_REASONING)}"

    def _after_reasoning(self, grammar: GrammarWriter) -> str:
        rules, layout = self.rules, self.layout
        if not rules.tools:
            return TEXT if rules.answer is None else grammar.part(rules.answer)
        after_head = {
            name: grammar.rule(f"{layout.arguments.write(grammar, tool)} {literal(layout.tail)}")
            for name, tool in rules.tools.items()
        }
        call = grammar.rule(
            either(f"{literal(layout.head(name))} {rest}" for name, rest in after_head.items())
        )
        more = f"({literal(layout.comma)} {call})*" if layout.comma and rules.allows_parallel_calls else ""
        ending = f"{more} {exactly(layout.end)} {grammar.marker(layout.closer)}"
        after_opener = grammar.rule(f"{exactly(layout.before)} {call} {ending}")
        if rules.allows_prose:
            return self._prose(grammar, after_opener, after_head, ending)
        # An answer in JSON starts as a call without its opener does.
        is_optional = rules.needs_call and not layout.needs_opener
        block = f"{either(map(grammar.opening, layout.openers))}{'?' * is_optional} {after_opener}"
        # A model that ends its line must still be free to stop.
        calls = rf'{block} ("\n" {block})* "\n"?' if self.has_several_blocks else block
        return (
            calls if rules.needs_call or rules.answer is None else either([grammar.part(rules.answer), calls])
        )

    def _prose(
        self, grammar: GrammarWriter, after_opener: str, after_head: dict[str, str], ending: str
    ) -> str:
        opener = grammar.rule(either(map(grammar.text_through, self.layout.openers)))
        mention = f"{opener} {grammar.terminal(either(map(literal, _MENTIONS)))}"
        line_start = rf'({ANYTHING} "\n")?'
        bare_call = either(
            f"{grammar.shortest(f'{line_start} {literal(self.layout.bare_head(name))}')} {rest}"
            for name, rest in after_head.items()
        )
        block = f"{opener} {after_opener} | {bare_call} {ending}"
        if self.has_several_blocks:
            return f"({mention} | {block})* {TEXT}"
        return f"({mention})* ({TEXT} | {block})"


class ConstrainedTagReader(ConstrainedReader):
    def __init__(self, reply: TaggedReply) -> None:
        layout = reply.layout
        super().__init__(reply.tokenizer, (OPEN_REASONING, CLOSE_REASONING, *layout.markers), reply.rules)
        self._reply = reply
        self._layout = layout
        self._openers = [self.signs[opener] for opener in layout.openers if reply.rules.tools]
        self._names = {layout.head(name): name for name in reply.rules.tools}
        self._bare_heads = [layout.bare_head(name) for name in reply.rules.tools]
        if reply.start.section == "reasoning":
            self.enter("reasoning")

    def read(self) -> Waiting[None]:
        source = self.source
        if self._reply.may_open_reasoning and (yield from source.take(self.signs[OPEN_REASONING])):
            self.enter("reasoning")
        if self.section == "reasoning":
            if not self._reply.start.text:
                yield from source.span(_LINE_BREAKS)
            close = self.signs[CLOSE_REASONING]
            yield from self.prose_through(["\n\n" + close, "\n" + close, close])
            self.enter("answer")
            yield from source.take(_AFTER_REASONING, "\n")
        try:
            if self.rules.allows_prose and self.rules.tools:
                yield from self._read_prose_and_calls()
            elif self.rules.needs_call or (yield from source.sees(self._openers)):
                while (yield from source.skip_blanks()):
                    yield from self._read_block(None)
            else:
                yield from self.prose_through()
        except DamagedError:
            pass  # The token limit has cut a call.

    def _read_prose_and_calls(self) -> Waiting[None]:
        source = self.source
        initials = CODE_CHARACTERS + "".join({start[0] for start in (*self._openers, *self._bare_heads)})
        resumed_at = source.position  # To the grammar, a line also starts where prose does.
        while (yield from self.prose_before(initials)):
            start = source.position
            offset = len((yield from source.sees(("\n\n", "\n"))))
            opener = yield from source.sees(self._openers, offset)
            starts_line = offset or start == resumed_at or source.between(start - 1, start) == "\n"
            if opener and (mention := (yield from source.sees(_MENTIONS, offset + len(opener)))):
                self.emit("answer", source.advance(offset + len(opener)))
                resumed_at = source.position + len(mention)
            elif not opener and not (starts_line and (yield from source.sees(self._bare_heads, offset))):
                self.emit("answer", source.advance(1))
            elif self.is_in_code:
                yield from self._read_examples()
                resumed_at = source.position
            else:
                source.position += offset
                yield from self._read_block(None)
                yield from source.span(_LINE_BREAKS)
                resumed_at = source.position

    def _read_examples(self) -> Waiting[None]:
        """Calls in Markdown code count only if the reply ends with them."""
        source = self.source
        start = end = source.position
        held: list[Call] = []
        try:
            while (yield from source.skip_blanks()):
                if held and not (yield from source.sees(self._openers)):
                    break
                yield from self._read_block(held)
                end = source.position
            else:
                for call in held:
                    call.send()
                return
        except DamagedError:
            end = max(end, start + 1)
        source.rewind(end)
        self.emit("answer", source.between(start, end))

    def _read_block(self, held: list[Call] | None) -> Waiting[None]:
        """Its calls stream, unless there is a list to hold them in."""
        source, layout = self.source, self._layout
        has_opener = yield from source.take(*self._openers)
        yield from expect(source, layout.before if has_opener else layout.before.lstrip())
        while True:
            head = yield from source.take(*self._names)
            if not head:
                raise DamagedError
            call = self.new_call(self._names[head])
            if held is None:
                call.send()
            else:
                held.append(call)
            yield from layout.arguments.read(source, call, self.rules.tools[call.name])
            yield from expect(source, layout.tail)
            if not layout.comma or not (yield from source.take(layout.comma)):
                break
        yield from expect(source, layout.end + self.signs.get(layout.closer, ""))

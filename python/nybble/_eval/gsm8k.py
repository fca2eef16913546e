"""GSM8K (Cobbe et al., 2021): few-shot prompts, and the marking of their answers."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from nybble._core import Error
from nybble._eval import intervals
from nybble._eval.completion import Completer, Job
from nybble._eval.records import read_records

# Those of vLLM's gsm8k_eval.py.
_STOP_STRINGS = ("Question", "Assistant:", "<|separator|>")
_ANSWER_MARK = "####"
# A minus straight after a word or bracket is a subtraction or a hyphen.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_MARKED_NUMBER = re.compile(rf"{_ANSWER_MARK}\s*\$?({_NUMBER.pattern})")


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: Decimal


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for record in read_records(path, ["question"]):
        question, solution = (record.text(name).strip() for name in ("question", "answer"))
        # Guessing at a solution's last number could mark right replies as wrong.
        final = solution.rpartition(_ANSWER_MARK)[2].strip().removeprefix("$").replace("\u2212", "-")
        if not question:
            raise Error(f"{record.place} has an empty question")
        if not _NUMBER.fullmatch(final):
            raise Error(f"{record.place}: the answer must be a number, or end in one as '{_ANSWER_MARK} 42'")
        problems.append(Problem(question, solution, _value(final)))
    return problems


def final_answer(reply: str) -> Decimal | None:
    """The first number that directly follows the mark, or else the last number."""
    reply = reply.replace("\u2212", "-").replace("{,}", ",")  # the second is LaTeX's
    if marked := _MARKED_NUMBER.search(reply):
        return _value(marked[1])
    numbers = _NUMBER.findall(reply)
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def evaluate(
    completer: Completer,
    problems: Sequence[Problem],
    shots: Sequence[Problem],
    *,
    max_tokens: int,
    concurrency: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    if {shot.question for shot in shots} & {problem.question for problem in problems}:
        raise Error("a problem is also among the shots, which would give its answer away")
    # Every prompt has the same shots, so the prefix cache computes them once.
    examples = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in shots)
    prompts = [f"{examples}Question: {problem.question}\nAnswer:" for problem in problems]
    started = time.perf_counter()
    replies, description = completer.complete(Job(prompts, _STOP_STRINGS, max_tokens, concurrency, progress))
    results = [_mark(problem, reply.text) for problem, reply in zip(problems, replies, strict=True)]
    correct = sum(result["correct"] for result in results)
    return {
        **description,
        "problems": len(problems),
        "shots": len(shots),
        "max_tokens": max_tokens,
        "correct": correct,
        "accuracy": correct / len(problems),
        "accuracy_interval": intervals.of_share(correct, len(problems)),
        "without_number": sum(result["answer"] is None for result in results),
        "cut_short": sum(reply.is_cut for reply in replies),
        "output_tokens": sum(reply.tokens for reply in replies),
        "seconds": time.perf_counter() - started,
        "results": results,
    }


def _mark(problem: Problem, reply: str) -> dict[str, Any]:
    answer = final_answer(reply)
    return {
        "correct": answer == problem.answer,
        "expected": str(problem.answer),
        "answer": None if answer is None else str(answer),
        "reply": reply,
    }

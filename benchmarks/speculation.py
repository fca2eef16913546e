"""Measures how many of prompt lookup's drafted tokens a trained model accepts, by kind of prompt."""

import argparse
import json
from pathlib import Path

import nybble

_EDITS = [
    "Correct the spelling in this passage. Reply with the corrected passage only.\n\n"
    "The ferry leaves the harbor at seven each morning, wether or not the fog has lifted. Most of its "
    "pasengers work on the island, and they sit in the same seats evry day. The captain, who has made the "
    "crossing for thirty years, says that he could stear it by the sound of the bell on the north pier. In "
    "winter the trip takes twise as long, and the kiosk sells nothing but soup.",
    "Rename the variable `acc` to `total` in this function. Reply with the code only.\n\n"
    "def order_value(lines, discounts):\n    acc = 0\n    for line in lines:\n"
    "        price = line.unit_price * line.quantity\n        if line.product in discounts:\n"
    "            price *= 1 - discounts[line.product]\n        acc += price\n"
    "    if acc > 100:\n        acc -= 5\n    return round(acc, 2)",
    "Rewrite this passage in the past tense. Reply with the passage only.\n\n"
    "Every spring the river floods the lower field, and the farmer moves her sheep to the hill behind the "
    "church. The water stays for a week or two. When it drains away, it leaves a layer of dark silt, and the "
    "grass that grows there is the best on the farm. Her neighbours build walls, but she lets the river in.",
]
_CHATS = [
    "Why is the sky blue?",
    "I have a free weekend and no money. What could I do?",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
]


def prompts_parser(description: str) -> argparse.ArgumentParser:
    """With the options of any benchmark that has a trained model answer these prompts."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize", default="nvfp4")
    parser.add_argument("--max-tokens", type=int, default=160)
    return parser


def prompts_by_kind(gsm8k: Path) -> dict[str, list[str]]:
    questions = [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()[: len(_EDITS)]]
    return {"Editing": _EDITS, "GSM8K": questions, "Open chat": _CHATS}


def table_row(kind: str, llm: nybble.LLM, prompts: list[str], max_tokens: int, temperature: float) -> str:
    engine = llm._generator.engine
    before = engine.statistics()
    for prompt in prompts:
        llm.chat(
            [{"role": "user", "content": prompt}], max_tokens=max_tokens, temperature=temperature, seed=0
        )
    after = engine.statistics()
    # A reply's first token comes from reading the prompt.
    tokens = after["output_tokens"] - before["output_tokens"] - len(prompts)
    drafted = after["draft_tokens"] - before["draft_tokens"]
    accepted = sum(after["accepted_tokens"]) - sum(before["accepted_tokens"])
    steps = max(tokens - accepted, 1)
    return (
        f"| {kind} | {tokens} | {(after['drafts'] - before['drafts']) / steps:.0%} "
        f"| {accepted} of {drafted} ({accepted / max(drafted, 1):.0%}) | {tokens / steps:.2f} |"
    )


def main() -> None:
    parser = prompts_parser(__doc__)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--speculative-config", type=json.loads, default={"num_speculative_tokens": 4})
    options = parser.parse_args()

    kinds = prompts_by_kind(options.gsm8k)
    llm = nybble.LLM(
        options.model, options.device, options.quantize, speculative_config=options.speculative_config
    )
    print("| Prompts | Tokens decoded | Steps with a draft | Drafted tokens accepted | Tokens a step |")
    print("|---|---|---|---|---|")
    for kind, prompts in kinds.items():
        print(table_row(kind, llm, prompts, options.max_tokens, options.temperature), flush=True)


if __name__ == "__main__":
    main()

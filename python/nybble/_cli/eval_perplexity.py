"""`nybble eval perplexity`. It imports its work late, because that is slow to import."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nybble import _options
from nybble._cli import options, output
from nybble._cli.eval_common import Data, describe, figure, find_data, number
from nybble._cli.signals import unwind_on_signals
from nybble._cli.table_flags import with_table_flags
from nybble._eval.model import LocalModel, ModelSettings

_WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/test-00000-of-00001.parquet"


@with_table_flags("eval")
def perplexity(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face id.")],
    data: Data = _WIKITEXT,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Where records hold their text. May be repeated."),
    ] = None,
    num_passages: Annotated[int, number("Consecutive passages, from the start of the text.")] = 32,
    passage_tokens: Annotated[int, number("The length of each.", least=2)] = 512,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The unquantised model to compare with.  [default: MODEL as stored, if options change it]",
        ),
    ] = None,
    reference_logits: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep the reference's logits here, and reuse them next time."),
    ] = None,
    no_reference: Annotated[bool, typer.Option("--no-reference", help="Measure perplexity alone.")] = False,
    *,
    given: _options.Options,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, and KL divergence from the unquantised model."""
    from nybble._eval.passages import read_corpus
    from nybble._eval.perplexity import evaluate

    if no_reference and (reference or reference_logits):
        raise typer.BadParameter("another option asks for a reference", param_hint="--no-reference")
    settings = ModelSettings(model, **given)
    compares = not no_reference and (reference or reference_logits or settings != settings.as_stored())
    text = read_corpus(find_data(data, takes_text=True), fields or [])
    unwind_on_signals()
    measured = LocalModel(settings)
    report = evaluate(
        measured,
        text,
        count=num_passages,
        length=passage_tokens,
        reference=measured.open_reference(reference) if compares else None,
        reference_file=reference_logits,
    )
    (output.write_json if as_json else _write)({"data": data, **report})


def _write(report: dict[str, Any]) -> None:
    facts = {
        "Model": describe(report),
        "Data": "{passages} x {passage_tokens} tokens of {data}".format(**report),
        "Perplexity": figure(report, "perplexity", ".3f"),
    }
    if report["reference"]:
        facts |= {
            "Reference": describe(report["reference"]),
            "Its perplexity": figure(report, "reference_perplexity", ".3f"),
            "Perplexity ratio": figure(report, "perplexity_ratio", ".4f"),
            "KL divergence, nats": figure(report, "kl_divergence", ".3g"),
            "Same top token": figure(report, "same_top_token", ".1%"),
            "Logit error": "median {median_logit_error:.2g}, 90th percentile {p90_logit_error:.2g}".format(
                **report
            ),
        }
    output.write_facts(facts)

"""Reads a data file of records: JSON, JSON lines, CSV, TSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble._core import Error
from nybble._files import read_text

_NOT_SPACE = re.compile(r"\S")

# Where each row is in its file, and the row.
_Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Record:
    place: str  # For messages.
    fields: dict[str, Any]  # By their names in lower case.

    def text(self, name: str) -> str:
        if name.lower() not in self.fields:
            raise Error(f"{self.place} has no field '{name}', only {', '.join(map(repr, self.fields))}")
        value = self.fields[name.lower()]
        if isinstance(value, bool) or not isinstance(value, str | int | float | None):
            raise Error(f"{self.place}: '{name}' must be text, not {type(value).__name__}")
        return "" if value is None else str(value)


def holds_records(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_records(path: Path) -> list[Record]:
    if not holds_records(path):
        raise Error(f"the name of {path} must end in one of {', '.join(_READERS)}")
    records = []
    for position, row in _READERS[path.suffix.lower()](path):
        place = f"{path}, {position}"
        if not isinstance(row, dict):
            raise Error(f"{place} must be an object with named fields, not {type(row).__name__}")
        records.append(Record(place, {name.strip().lower(): value for name, value in row.items()}))
    if not records:
        raise Error(f"{path} has no records")
    return records


def _json_rows(path: Path) -> _Rows:
    """Either name may hold an array, or objects one after another, on one line each or indented."""
    text, decoder = read_text(path), json.JSONDecoder()
    end, counted, line = 0, 0, 1
    while start := _NOT_SPACE.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise Error(f"{path} is not valid JSON: {error}") from error
        if isinstance(value, list):
            yield from ((f"record {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _table_rows(path: Path) -> _Rows:
    text = read_text(path)
    # Spreadsheets in much of Europe write semicolons. Only the header is free of prose.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        for row in rows:
            if any(row[len(header) :]):
                raise Error(f"{path}, line {reader.line_num} has more cells than the header's {len(header)}")
            yield f"line {reader.line_num}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise Error(f"{path}, line {reader.line_num} is not valid CSV: {error}") from error


def _parquet_rows(path: Path) -> _Rows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise Error(f"{path.name} is a Parquet file, and reading it needs `pip install pyarrow`") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise Error(f"cannot read {path} as Parquet: {error}") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


_READERS = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _table_rows,
    ".tsv": _table_rows,
    ".parquet": _parquet_rows,
}

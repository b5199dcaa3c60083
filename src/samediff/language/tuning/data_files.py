"""Reads examples from plain text, JSON Lines and CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from samediff.core.errors import FileError, some_quoted

# For each example, the number of its first line, and its fields.
Records: TypeAlias = list[tuple[int, dict[str, Any]]]

PLAIN_SUFFIXES = ".txt", ".text", ".md"
_TABLE_SUFFIXES = ".csv", ".tsv"
_SUFFIXES = (*PLAIN_SUFFIXES, *_TABLE_SUFFIXES, ".jsonl", ".ndjson", ".json")

# The first of these that a record has all of.
_LAYOUTS = ("messages",), ("prompt", "completion"), ("text", "label"), ("text",)
_WANTED = "'text', or 'prompt' and 'completion', or 'messages', or 'text' and 'label'"
_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**31 - 1


def is_text_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read_text(path: Path) -> str:
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror}.", str(path)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _bad_line(path, line, "it is not UTF-8. Save the file in that encoding.") from None
    if "\0" in text:
        raise FileError("it has zero bytes, so it is no UTF-8 text. Save it as that.", str(path))
    if not text.strip():
        raise FileError("it is empty.", str(path))
    return text


def read_records(path: Path) -> Records:
    """Each has the fields of one of the layouts. Either all have a label, or none has."""
    read = _table_rows if path.suffix.lower() in _TABLE_SUFFIXES else _json_rows
    records = [(line, _record(row, path, line)) for line, row in read(read_text(path), path)]
    if not records:
        raise FileError("it holds no examples.", str(path))
    if any("label" in record for _, record in records):
        for line in (line for line, record in records if "label" not in record):
            raise _bad_line(path, line, "it has no 'text' with a 'label', as other lines have.")
    return records


def _json_rows(text: str, path: Path) -> Records:
    """One value after another, on any number of lines each, and perhaps all in a list."""
    rows: Records = []
    decoder, line, counted = json.JSONDecoder(), 1, 0
    is_list = re.match(r"\s*\[", text) is not None
    at = text.index("[") + 1 if is_list else 0
    while True:
        while at < len(text) and text[at] in " \t\n\ufeff" + ",]" * is_list:
            at += 1
        if at == len(text):
            return rows
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply").removesuffix(" at")
            raise _bad_line(path, line, f"it is no valid JSON ({reason}).") from None
        rows.append((line, value))


def _table_rows(text: str, path: Path) -> Records:
    """The delimiter is the one with which the header names the columns, and the rows fit it."""
    csv.field_size_limit(_LONGEST_CELL)
    failures = []
    for delimiter in _DELIMITERS:
        rows, names = _cells(text, delimiter, path), []
        try:
            if _layout(names := [_key(name) for name in next(rows, (1, []))[1]]):
                return _under(names, rows, path)
        except FileError as failure:
            failures += [failure] if names else []
    if failures:
        raise failures[0]
    line, first = next((n, x) for n, x in enumerate(text.split("\n"), 1) if x.strip())
    reason = f"the first row must name the columns {_WANTED}, but is {first!r:.80}."
    raise _bad_line(path, line, reason)


def _cells(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    # A cell's leading space is part of its text, unless the header has one after each delimiter.
    first = text.lstrip().partition("\n")[0]
    is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
    reader, line = csv.reader(io.StringIO(text), **dialect), 1  # type: ignore[arg-type]
    try:
        for row in reader:
            is_hint = line == 1 and row[:1] == ["sep="]  # Excel's, which names the delimiter
            if any(cell.strip() for cell in row) and not is_hint:
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        advice = "Close each quote, and double those inside a cell."
        raise _bad_line(path, line, f"it is no valid CSV ({error}). {advice}") from None


def _under(names: list[str], rows: Iterator[tuple[int, list[str]]], path: Path) -> Records:
    for name in (name for name in _layout(names) if names.count(name) > 1):
        raise FileError(f"it has two columns named {name!r}. Keep one.", str(path))
    found = []
    for line, row in rows:
        if any(cell.strip() for cell in row[len(names) :]):
            reason = f"it has {len(row)} cells, and the header {len(names)}."
            raise _bad_line(path, line, f"{reason} Put quotes around a text with a delimiter.")
        if list(map(_key, row)) != names:  # files that were joined repeat their header
            found.append((line, dict(zip(names, row + [""] * len(names)))))
    return found


def _record(row: Any, path: Path, line: int) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise _bad_line(path, line, f"it must be an object with {_WANTED}, not {row!r:.40}.")
    fields = {_key(name): value for name, value in row.items()}
    filled = [name for name, value in fields.items() if not _is_empty(value)]
    # A table may mix layouts, but an empty label does not make a row one of plain text.
    layout = _layout([*filled, *fields.keys() & {"label"}]) or _layout(list(fields))
    if not layout:
        found = some_quoted(fields) or "no keys"
        raise _bad_line(path, line, f"it needs {_WANTED}, but has {found}.")
    record = {}
    for name in layout:
        value = fields[name]
        if _is_empty(value):
            raise _bad_line(path, line, f"its {name!r} is empty. Fill it, or remove the line.")
        if name == "messages" and isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise _bad_line(path, line, "its 'messages' must be a list, in JSON.") from None
        if isinstance(value, int | float) and name != "messages":
            value = json.dumps(value)
        if name in ("text", "label") and not isinstance(value, str):
            raise _bad_line(path, line, f"its {name!r} must be one string, not {value!r:.40}.")
        record[name] = value
    return record


def _layout(names: list[str]) -> tuple[str, ...]:
    return next((layout for layout in _LAYOUTS if set(layout) <= set(names)), ())


def _is_empty(value: Any) -> bool:
    is_blank = isinstance(value, str) and not value.strip()
    return is_blank or value is None or value == [] or value != value  # the last is NaN


def _key(name: str) -> str:
    return name.replace("\ufeff", "").strip().strip('"').lower()


def _bad_line(path: Path, line: int, reason: str) -> FileError:
    return FileError(reason, f"{path}, line {line}")

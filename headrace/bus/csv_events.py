"""Events from a table with a header row, as a spreadsheet or a database exports it."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import TextIO

from headrace.bus.cells import Cell, CommaCell
from headrace.core.errors import ConfigError

MAX_LINE_CHARACTERS = 2**17  # the csv module's own limit on a cell
_MOST_ROWS_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"
_FOOTER = re.compile(r"\(\d+ rows?\)|```")
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]


def read_csv(file: TextIO, type_field: str, fields: Sequence[str]) -> Iterator[tuple[int, dict[str, object]]]:
    """Each row's cells in the columns that matter, with its line. An empty cell is a missing field."""
    lines = _lines(file)
    above, separator, titles = _header(lines, type_field)
    columns = _columns(titles, [type_field, *fields])
    make_cell = CommaCell if separator == ";" else Cell
    for line, cells in _without_totals(_rows(lines, above, separator, titles), type_at=columns[0][1]):
        yield line, {name: make_cell(cells[at]) for name, at in columns if any(cells[at : at + 1])}


def _rows(lines: Iterator[str], above: int, separator: str, titles: list[str]) -> Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(titles) :]):
                raise csv.Error(f"more cells than the header has. Quote a value that holds a {separator!r}")
            if any(cells) and cells != titles and not _FOOTER.fullmatch("".join(cells)):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = str(error).replace("unexpected end of data", "a quote is never closed")
        raise ConfigError(f"line {line}: {problem}.") from None


def _without_totals(rows: Rows, type_at: int) -> Rows:
    """A row that starts with "Total" is an event like any other, unless it is last and has no other type."""
    total = None
    for line, cells in rows:
        if total:
            yield total
            total = None
        if _TOTAL.fullmatch(cells[0]) and not (type_at and any(cells[type_at : type_at + 1])):
            total = line, cells
        else:
            yield line, cells


def _lines(file: TextIO) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(MAX_LINE_CHARACTERS + 1)):
            return
        if len(line) > MAX_LINE_CHARACTERS:
            raise ConfigError(f"line {number}: over {MAX_LINE_CHARACTERS:,} characters long. Export JSON.")
        yield line


def _header(lines: Iterator[str], type_field: str) -> tuple[int, str, list[str]]:
    """The first row that names the type's column: its line, its separator and its titles."""
    first = ""
    for number, line in enumerate(islice(lines, _MOST_ROWS_ABOVE_HEADER), 1):
        first = first or line.strip()
        for separator in _SEPARATORS:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if _folded(type_field) in map(_folded, row):
                return number, separator, [title.strip() for title in row]
    raise ConfigError(
        f"not JSON, and as CSV it has no column {type_field!r}. It starts with {first!r:.200}. "
        "Name the column with --type-field."
    )


def _columns(titles: list[str], names: Sequence[str]) -> list[tuple[str, int]]:
    columns = []
    for name in names:
        found = [at for at, title in enumerate(titles) if title == name]
        found = found or [at for at, title in enumerate(titles) if _folded(title) == _folded(name)]
        if len(found) > 1:
            raise ConfigError(f"has {len(found)} columns named {name!r}. Rename all but one.")
        columns += [(name, at) for at in found]
    return columns


def _folded(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", title.strip().casefold())

"""Scenarios from a table of time and rate, as Grafana or a spreadsheet exports it."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path

from headrace.core.errors import ConfigError, did_you_mean
from headrace.core.text import read_text
from headrace.scenarios.cells import Cell, is_time, read_rates, read_times
from headrace.scenarios.model import Scenario, Stretch

MAX_FILE_BYTES = 10_000_000
MAX_ROWS = 100_000
_SAMPLE_ROWS = 200
_TOO_LONG = f"has more than the limit of {MAX_ROWS:,} rows. Export it with a longer interval."
_TIME_TITLE = re.compile(r"(time|timestamp|date|date.?time|t|elapsed|seconds?|minutes?|hours?)(\b|_)", re.I)
_RATE_TITLE = re.compile(r"(rate|value)(\b|_)", re.I)
_SUMMARY = re.compile(r"(grand )?(total|sum|average|mean)s?:?", re.I)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$|#+$)")  # but not a spreadsheet's #DIV/0!

Row = tuple[int, list[str]]  # line number, cells


def read_series(path: Path, column: str | None) -> Scenario:
    """Each row's rate holds until the next row, and the last row's for as long as the one before."""
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        points = sorted(_points(text, column))
        for (time, _, line), (later, _, other) in pairwise(points):
            if time == later:
                raise ConfigError(f"lines {line} and {other} have the same time. Export one series, in UTC.")
    except (ConfigError, csv.Error) as error:
        raise ConfigError(f"{path}: {error}") from None
    edges = [round(time - points[0][0], 6) for time, _, _ in points]
    edges.append(2 * edges[-1] - edges[-2])
    spans = zip(pairwise(edges), points, strict=True)
    return Scenario(str(path), tuple(Stretch(start, end, rate) for (start, end), (_, rate, _) in spans))


def _points(text: str, column: str | None) -> list[tuple[float, float, int]]:
    if text.count("\n") > 5 * MAX_ROWS:  # blank ones too take time to read
        raise ConfigError(_TOO_LONG)
    lines = text.split("\n")
    separator = max(";\t|,", key=lambda separator: _evenness(lines, separator))
    titles, rows = _table(_rows(lines, separator, MAX_ROWS + _SAMPLE_ROWS))
    if len(rows) > MAX_ROWS:
        raise ConfigError(_TOO_LONG)
    time_at, rate_at = _columns(titles, rows, column)
    for line, cells in rows:
        if any(cells[len(titles) :]):
            raise ConfigError(f"line {line} has too many cells. Quote a number that holds a {separator!r}.")
    time_cells = [Cell(line, " ".join(_cell(cells, at) for at in time_at)) for line, cells in rows]
    rate_cells = [Cell(line, _cell(cells, rate_at)) for line, cells in rows]
    times = read_times(time_cells, titles[time_at[0]], separator)
    rates = read_rates(rate_cells, titles[rate_at], separator)
    return list(zip(times, rates, (line for line, _ in rows), strict=True))


def _rows(lines: list[str], separator: str, most: int) -> list[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip().lstrip("'") for cell in cells]) for cells in reader)
    return list(islice((row for row in rows if any(row[1]) and not _COMMENT.match(row[1][0])), most))


def _evenness(lines: list[str], separator: str) -> int:
    """How many of the first rows `separator` cuts into the same number of cells."""
    widths = Counter(len(cells) for _, cells in _rows(lines, separator, _SAMPLE_ROWS) if len(cells) > 1)
    return max(widths.values(), default=0)


def _table(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The column titles, empty if there are none, and the rows of data without title or footer."""

    def is_data(cells: list[str]) -> bool:
        times = [is_time(cell) for cell in cells if cell]
        return len(times) > 1 and (times[0] or sum(times) > 1)

    def is_footer(cells: list[str]) -> bool:
        filled = [cell for cell in cells if cell]
        return bool(_SUMMARY.fullmatch(filled[0])) or (len(filled) == 1 and not is_time(filled[0]))

    head = [cells for _, cells in rows[:_SAMPLE_ROWS]]
    above = head[: next((at for at, cells in enumerate(head) if is_data(cells)), 0)]
    headers = [at for at, cells in enumerate(above) if sum(map(bool, cells)) > 1]
    headers = [at for at in headers if not any(map(is_time, above[at]))] or headers
    headers = [at for at in headers if any(map(_TIME_TITLE.match, above[at]))] or headers
    titles = above[headers[-1]] if headers else []
    first = headers[-1] + 1 if headers else sum(not any(map(is_time, cells)) for cells in above)
    data = [row for row in rows[first:] if row[1] != titles]
    if titles and data and not any(map(is_time, data[0][1])):  # a row of units
        units = data.pop(0)[1]
        titles = [f"{title} {_cell(units, at)}".strip() for at, title in enumerate(titles)]
    while data and is_footer(data[-1][1]):
        data.pop()
    if len(data) < 2 or not any(is_data(cells) for _, cells in data):
        raise ConfigError(
            "needs two rows or more of a time and a rate, such as 09:00,120. TOML ends in .toml."
        )
    return titles or [""] * max(len(cells) for _, cells in data[:2]), data


def _columns(titles: list[str], rows: list[Row], column: str | None) -> tuple[list[int], int]:
    """Where the time is, which may be a date column and a time column, and where the rate is."""
    folded = [title.lower() for title in titles]
    used = _columns_with(bool, rows, len(titles))
    time_at = [at for at in used if _TIME_TITLE.match(titles[at])][:1] or used[:1]
    if "date" in folded and "time" in folded:
        time_at = [folded.index("date"), folded.index("time")]
    others = [at for at in used if at not in time_at]
    known = [titles[at] for at in others]
    if column is not None:
        chosen = [at for at in others if folded[at] == column.strip().lower()]
        if not chosen:
            raise ConfigError(
                f"has no column {column!r}.{did_you_mean(column, known)} It has {known!r:.300}."
            )
        return time_at, chosen[0]
    digits = _columns_with(lambda cell: cell[:1].isdigit(), rows, len(titles))
    numeric = [at for at in digits if at not in time_at] or others
    chosen = [at for at in numeric if _RATE_TITLE.match(titles[at])] or numeric
    if len(chosen) != 1:
        remedy = "Pick one with --column." if any(known) else "Keep two columns, time and rate."
        raise ConfigError(f"{len(chosen)} columns could be the rate: {known!r:.300}. {remedy}")
    return time_at, chosen[0]


def _columns_with(test: Callable[[str], bool], rows: list[Row], width: int) -> list[int]:
    return sorted({at for _, cells in rows for at, cell in enumerate(cells[:width]) if test(cell)})


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""

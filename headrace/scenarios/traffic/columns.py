"""Which columns of a table hold the time and the values, and whether each row is one message."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from headrace.core.errors import ConfigError, did_you_mean
from headrace.scenarios.traffic import titles
from headrace.scenarios.traffic.dates import is_date
from headrace.scenarios.traffic.numbers import Cell, is_amount, is_blank
from headrace.scenarios.traffic.request import EVERY_SERIES, Request
from headrace.scenarios.traffic.spacing import is_sampled, is_scattered
from headrace.scenarios.traffic.tables import NO_ROWS, Row, Table, cell_at
from headrace.scenarios.traffic.times import TimeReader, is_clock, is_epoch, is_time, time_reader

AS_EVENTS = "If each row is one message, use --values events."


@dataclass(frozen=True)
class Column:
    """A column's place, its title, and its cells that are not blank among the first rows."""

    at: int
    title: str
    cells: list[str]

    def __str__(self) -> str:
        return f"{self.title!r:.100}" if self.title else f"column {self.at + 1}"

    @property
    def is_dated(self) -> bool:
        return 2 * sum(map(is_date, self.cells)) > len(self.cells)

    @property
    def is_epoch(self) -> bool:
        return bool(self.cells) and all(map(is_epoch, self.cells))

    @property
    def is_numeric(self) -> bool:
        return 2 * sum(is_amount(cell.lstrip("-")) for cell in self.cells) >= max(1, len(self.cells))

    @property
    def counts_rows(self) -> bool:
        numbers = [int(cell) for cell in self.cells if cell.isdecimal() and len(cell) < 20]
        return len(numbers) == len(self.cells) and {b - a for a, b in pairwise(numbers)} in ({1}, {-1})


@dataclass
class Layout:
    """The part that each column plays. With no `values`, each row is one message."""

    table: Table
    request: Request
    time: list[Column]  # one column, or a date and its time of day
    values: list[Column] = field(default_factory=list)
    labels: list[Column] = field(default_factory=list)  # those that can tell one series from another
    series: list[str] = field(default_factory=list)  # the labels of the rows to keep
    warnings: list[str] = field(default_factory=list)

    def time_cell(self, row: Row) -> Cell:
        line, cells = row
        text = cell_at(cells, self.time[0].at)
        if len(self.time) > 1:
            clock = ":".join(cell_at(cells, column.at).zfill(2) for column in self.time[1:])
            text = f"{text} {clock}" if ":" in clock else f"{text} {clock}:00"
        return Cell(line, text)

    def time_reader(self) -> TimeReader:
        def column() -> Iterator[Cell]:
            return map(self.time_cell, self.table.rows())

        title, zone = self.time[0].title, self.request.timezone
        return time_reader(column, title, self.table.separator, zone, is_log=not self.values)


def find_layout(table: Table, request: Request) -> Layout:
    width = min(len(table.titles), max((len(cells) for _, cells in table.sample), default=0))
    columns = [
        Column(at, title, [text for _, cells in table.sample if not is_blank(text := cell_at(cells, at))])
        for at, title in enumerate(table.titles[:width])
    ]
    if len(table.sample) < 2:
        raise ConfigError(NO_ROWS)
    layout = Layout(table, request, _time_columns(columns, table, request.time_column))
    others = [column for column in columns if column not in layout.time]
    named = {name: _named(name, others) for name in request.columns}
    layout.series = [name for name, column in named.items() if not column and name != EVERY_SERIES]
    if request.values != "events":
        layout.values = [column for column in named.values() if column] or _value_columns(layout, others)
    layout.labels = [
        column
        for column in others
        if column not in layout.values
        and not (column.is_dated or column.counts_rows)
        and (
            not column.is_numeric
            or not _could_be_values(column, layout)
            or titles.names_measure(column.title)
        )
    ]
    if table.value_at is not None:
        layout.labels = columns[table.value_at + 1 :]
    rivals = [str(column) for column in others if column.is_dated and len(set(column.cells)) > 1]
    if rivals and not layout.values and not request.time_column:
        layout.warnings.append(f"There are times in {', '.join(rivals)} too. --time-column picks another.")
    return layout


def no_such_column(name: str, known: list[str]) -> ConfigError:
    return ConfigError(f"has no column {name!r}.{did_you_mean(name, known)} It has {known!r:.300}.")


def _named(name: str, columns: list[Column]) -> Column | None:
    """By its title, or where it has none by its number."""
    wanted = name.strip().lower()
    return next((c for c in columns if wanted == (c.title.lower() or str(c.at + 1))), None)


def _time_columns(columns: list[Column], table: Table, name: str | None) -> list[Column]:
    if name is not None:
        if not (time := _named(name, columns)):
            raise no_such_column(name, table.titles)
    elif table.value_at is not None:
        time = columns[0]
    elif not (time := _likeliest_time(columns, has_titles=any(table.titles))):
        raise ConfigError(
            f"has no column of times among {table.titles!r:.300}; an id or an index is none. "
            "Export the times too, or name their column with --time-column."
        )
    others = [column for column in columns if column.cells and column is not time]
    days = (c for c in (time, *others) if c.is_dated and not any(":" in cell for cell in c.cells))
    day = next(days, None)
    if day and is_clock(time.cells[0] if time.cells else ""):
        return [day, time]
    if day is not time:
        return [time]
    clock = [column for column in others if is_clock(column.cells[0])][:1]
    hour = [column for column in others if titles.words(column.title) in ("hour", "hr", "hour of day")][:1]
    minute = [column for column in others if hour and titles.words(column.title) in ("minute", "min")][:1]
    return [time, *(clock or hour + minute)]


def _likeliest_time(columns: list[Column], *, has_titles: bool) -> Column | None:
    usable = [column for column in columns if any(map(is_time, column.cells))]
    usable = [c for c in usable if c.is_dated or not titles.names_id(c.title) or (c.is_epoch and not c.title)]
    titled = [
        c for c in usable if titles.names_time(c.title) or (titles.names_arrival(c.title) and c.is_epoch)
    ]
    dated = [column for column in usable if column.is_dated]
    changing = [column for column in dated if len(set(column.cells)) > 1]
    changing.sort(key=lambda c: (not titles.names_arrival(c.title), not titles.names_time(c.title)))
    changing.sort(key=lambda column: not any(":" in cell for cell in column.cells))
    epochs = [c for c in usable if c.is_epoch and not titles.names_value(c.title)]
    clocks = [column for column in usable if is_clock(column.cells[0])]
    first = [c for c in usable[:1] if not (has_titles and not c.title and c.counts_rows)]
    first = [c for c in first if not titles.names_value(c.title) and not titles.names_count(c.title)]
    if first and any(titles.names_id(column.title) for column in columns[: first[0].at]):
        first = [column for column in first if column is not usable[-1]]
    # A date that never changes is the time only with an hour beside it, or if nothing else is.
    hours = dated if any(titles.words(c.title) in ("hour", "hr", "hour of day") for c in usable) else []
    titled_epochs = [column for column in titled if column.is_epoch]
    timed = [column for column in changing if ":" in column.cells[0]]
    order = (*timed, *titled_epochs, *changing, *hours, *clocks, *titled, *dated, *epochs, *first)
    return next(iter(order), None)


def _could_be_values(column: Column, layout: Layout) -> bool:
    """Any column of numbers but an id, an index, or the time again."""
    if titles.names_value(column.title):
        return True
    is_index = column.counts_rows and column.at < layout.time[0].at
    is_time_again = column.is_epoch and (titles.names_time(column.title) or column.title == "key")
    return column.is_numeric and not (is_index or is_time_again or titles.names_id(column.title))


def _value_columns(layout: Layout, others: list[Column]) -> list[Column]:
    table, request = layout.table, layout.request
    if table.value_at is not None:
        return [column for column in others if column.at == table.value_at]
    numeric = [column for column in others if _could_be_values(column, layout)]
    plain = [column for column in numeric if not titles.names_measure(column.title)]
    chosen = [column for column in plain if titles.names_value(column.title)] or plain
    if EVERY_SERIES in request.columns and chosen:
        return chosen
    if not request.values and _are_events(layout, chosen, numeric, others):
        return []
    known = [column.title or column.at + 1 for column in chosen or others]
    if layout.series and len(chosen) != 1:
        raise no_such_column(layout.series[0], list(map(str, known)))
    if not chosen:
        raise ConfigError(
            f"has no clear column of values among {known!r:.300}. Pick one with --column. {AS_EVENTS}"
        )
    if len(chosen) > 1:
        raise ConfigError(
            f"{len(chosen)} columns could be the rate: {known!r:.300}. Pick one with --column, "
            f"or add them up with --column {EVERY_SERIES}. {AS_EVENTS}"
        )
    return chosen


def _are_events(layout: Layout, chosen: list[Column], numeric: list[Column], others: list[Column]) -> bool:
    says = (titles.names_value, titles.names_rate, titles.names_count)
    if any(test(column.title) for column in chosen for test in says):
        return False
    reader, times = layout.time_reader(), []
    for row in layout.table.sample:
        with suppress(ConfigError):
            times.append(reader.read(layout.time_cell(row)))
    if not numeric:
        unread = [c for c in others if not titles.names_id(c.title) and not c.counts_rows]
        if not (reader.is_dated or others or any(layout.table.titles) or is_clock(layout.time[0].cells[0])):
            raise ConfigError(f"{NO_ROWS} If each number is the time of one message, use --values events.")
        if is_sampled(times) and (unread or layout.table.is_log):
            layout.warnings.append(
                "The rows are evenly spaced, but hold no column of numbers to read as values."
            )
        return True
    if not chosen:
        return not is_sampled(times)
    if _has_milliseconds(layout, chosen[0]):
        is_log = not is_sampled(times) or any(cell.startswith("0") for cell in chosen[0].cells)
        if is_log:
            layout.warnings.append(
                "The three digits after the comma were read as milliseconds. "
                "If they are values, use --values."
            )
        return is_log
    if reader.is_dated and is_scattered(times) and not any("/" in cell for cell in chosen[0].cells):
        layout.warnings.append(
            f"The times come at no fixed step, so each row was read as one message. If {chosen[0]} holds "
            "rates or counts, use --values."
        )
        return True
    return False


def _has_milliseconds(layout: Layout, column: Column) -> bool:
    """Python's logging writes 09:00:00,220, which also reads as a time and a value."""
    table, time = layout.table, layout.time[0]
    follows_seconds = column.at == time.at + 1 and re.search(r":\d\d:\d\d$", time.cells[0])
    is_bare = table.separator == "," and not any(table.titles)
    return bool(is_bare and follows_seconds and all(re.fullmatch(r"\d{3}", cell) for cell in column.cells))

"""CSV and TSV files, as programs and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import logging
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from halfbyte.batch.source import LONGEST_LINE, UNDECODABLE, decoding, not_utf_8
from halfbyte.batch.values import BatchError

logger = logging.getLogger(__name__)

_DELIMITERS = "\t;,|"  # of several in a header, the first wins: names often hold commas
_ONE_COLUMN = "\x1f"  # as the delimiter, it leaves every comma in its cell
_LINES_BEFORE_HEADER = 50
_ROWS_TO_CONFIRM = 10
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-][\d\s.,']*(?:(?<=\d)[eE][+-]?\d+)?[%€$£]?\s*")


class DelimitedTable:
    """The rows under a header, as text. Empty rows, and any above the header, are passed over.

    Attributes:
        columns: The header's cells.
        delimiter: What separates cells, or None in a table of one column.
        marked: Whether a spreadsheet needs a byte order mark to read the same text back.
    """

    def __init__(
        self,
        file: io.BufferedReader,
        name: str,
        encoding: str | None,
        delimiter: str | None,
        count_wanted: Callable[[Sequence[str]], int],
    ) -> None:
        self._file, self._name, self._encoding = file, name, encoding
        self._start = file.tell()
        self.marked = file.peek(3).startswith(
            (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        ) or encoding not in (None, "utf-8")
        self._empty_rows: list[int] = []  # for each, how many other rows come before it
        csv.field_size_limit(LONGEST_LINE)
        self._above, self._dialect, self.columns = self._find_header(delimiter, count_wanted)
        found = self._dialect["delimiter"]
        self.delimiter: str | None = None if found == _ONE_COLUMN else found
        if self._has_no_quoting():
            self._dialect["quoting"] = csv.QUOTE_NONE
        if self._above and count_wanted(self.columns):
            logger.info("The header is line %d; the output begins there.", self._above + 1)

    def rows(self, places: Sequence[int]) -> Iterator[list[Any]]:
        """Yields these columns of each row."""
        reader = csv.reader(self._lines(self._above), strict=True, **self._dialect)
        width, count, row, empty_rows = len(self.columns), 0, self._above + 1, []
        try:
            next(reader, None)
            for row, cells in enumerate(reader, self._above + 2):
                if not any(map(str.strip, cells)):
                    empty_rows.append(count)
                    continue
                if any(map(str.strip, cells[width:])):
                    raise BatchError(
                        f"Row {row} of {self._name} has {len(cells)} cells, but its header has "
                        f"{width}. Put double quotes around each cell that holds "
                        f"{self.delimiter!r}, or name every column."
                    )
                count += 1
                yield [cells[place] if place < len(cells) else "" for place in places]
        except csv.Error as error:
            raise BatchError(
                f"Row {row + 1} of {self._name} cannot be read: {error}. A cell that begins with a "
                "double quote must end with one, and have those within it doubled."
            ) from None
        self._empty_rows = empty_rows

    def row_number(self, number: int) -> int:
        """Returns where a spreadsheet shows the row that `rows` has yielded in this place."""
        return self._above + 1 + number + bisect_left(self._empty_rows, number)

    def _find_header(
        self, delimiter: str | None, count_wanted: Callable[[Sequence[str]], int]
    ) -> tuple[int, dict[str, Any], list[str]]:
        """Returns the first line that has the wanted columns, or else the likeliest header."""
        lines = list(itertools.islice(self._lines(0), _LINES_BEFORE_HEADER))
        if not any(map(str.strip, lines)):
            raise BatchError(f"{self._name} is empty, so it has no header. Give another --src.")
        candidates = [
            (index, dialect, cells)
            for index in range(len(lines))
            for dialect, cells in _readings(lines[index:], delimiter)
        ]
        most = max(count_wanted(cells) for *_, cells in candidates)

        def likelihood(candidate: tuple[int, dict[str, Any], list[str]]) -> int:
            """A title or a row may hold a column's name too."""
            index, dialect, cells = candidate
            has_names = sum(bool(cell.strip()) for cell in cells) > 1
            if has_names and _heads_rows(lines[index:], dialect):
                return 3
            return 2 if most and len(cells) == 1 else int(has_names)

        return max((x for x in candidates if count_wanted(x[2]) == most), key=likelihood)

    def _has_no_quoting(self) -> bool:
        """Programs often join cells with tabs and quote nothing, so that a quote is just text."""
        if self.delimiter != "\t":
            return False
        with suppress(csv.Error):
            deque(csv.reader(self._lines(self._above), strict=True, **self._dialect), maxlen=0)
            return False
        lines = filter(str.strip, self._lines(self._above))
        return all(line.count("\t") == len(self.columns) - 1 for line in lines)

    def _lines(self, skipped: int) -> Iterator[str]:
        self._file.seek(self._start)
        with decoding(self._file, self._name, self._encoding, newline="") as (reader, known):
            for number, line in enumerate(reader, 1):
                if UNDECODABLE in line and known:
                    raise BatchError(f"Line {number} of {self._name} is not valid {known}.")
                if UNDECODABLE in line:
                    raise not_utf_8(self._name, number)
                if number > skipped:
                    yield line.removeprefix("\ufeff")


def _readings(
    lines: Sequence[str], delimiter: str | None
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yields the dialects that the first row may have, the likeliest first, each with its cells."""
    likeliest = {"delimiter": delimiter} if delimiter else _sniff(lines[0])
    yield likeliest, next(csv.reader(lines, **likeliest))
    for other in "" if delimiter else _DELIMITERS + _ONE_COLUMN:
        cells = next(csv.reader(lines, delimiter=other))
        if len(cells) > 1 or other == _ONE_COLUMN:
            yield {"delimiter": other}, cells


def _heads_rows(lines: Sequence[str], dialect: dict[str, Any]) -> bool:
    """Says whether most of the rows under the first have several cells, and fit under it."""
    header = next(reader := csv.reader(lines, **dialect))
    rows = itertools.islice((row for row in reader if any(map(str.strip, row))), _ROWS_TO_CONFIRM)
    fits = [len(row) > 1 and not any(map(str.strip, row[len(header) :])) for row in rows]
    return 2 * sum(fits) > len(fits)


def _sniff(line: str) -> dict[str, Any]:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    with suppress(csv.Error):
        found = sniffer.sniff(line.strip("\r\n")[:2000], _DELIMITERS)
        if found.delimiter in _DELIMITERS:
            return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    return {"delimiter": _ONE_COLUMN}


def delimited_row(cells: Iterable[str], delimiter: str) -> str:
    """Writes a row. A cell that a spreadsheet would run as a formula gets an apostrophe first."""
    safe = (f"'{x}" if _FORMULA.match(x) and not _NUMBER.fullmatch(x) else x for x in cells)
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerow(safe)
    return out.getvalue()

"""CSV and TSV files, as programs and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import logging
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from halfbyte.batch.source import LONGEST_LINE, UNDECODABLE, decoding, not_utf_8
from halfbyte.batch.values import BatchError

logger = logging.getLogger(__name__)

_DELIMITERS = "\t;,|"  # of several in a header, the first wins: names often hold commas
_ONE_COLUMN = "\x1f"  # as the delimiter, it leaves every comma in its cell
_LINES_BEFORE_HEADER = 50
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
        candidates = []
        for index, line in enumerate(lines):
            dialect = {"delimiter": delimiter} if delimiter else _sniff(line)
            candidates.append((index, dialect, next(csv.reader(lines[index:], **dialect))))

        def rank(candidate: tuple[int, Any, list[str]]) -> tuple[int, int]:
            cells = candidate[2]  # a title has one, which may be a column's name too
            return count_wanted(cells), min(sum(bool(cell.strip()) for cell in cells), 2)

        if not any(map(str.strip, lines)):
            raise BatchError(f"{self._name} is empty, so it has no header. Give another --src.")
        return max(candidates, key=rank)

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

"""A table's rows as lines of JSON, so that they are asked and answered as JSON Lines are."""

import base64
import io
import json
import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from halfbyte.batch.columns import find, folded
from halfbyte.batch.formats import FormatName, JsonObject, json_line
from halfbyte.batch.job import BatchJob
from halfbyte.batch.json_lines import READ_FIELDS, TEXT_FIELDS, JsonLines
from halfbyte.batch.source import FileInput
from halfbyte.batch.tables.delimited import DelimitedTable
from halfbyte.batch.values import BatchError, Line
from halfbyte.checkpoint.files import listing
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.setting_names import GENERATION_SETTINGS

logger = logging.getLogger(__name__)

_USUAL_COLUMNS = ("prompt", "messages")
_STOPS = GENERATION_SETTINGS["stop"].names


class Table(Protocol):
    columns: list[str]

    def rows(self, places: Sequence[int]) -> Iterator[list[Any]]:
        """Yields these columns of each row."""

    def row_number(self, number: int) -> int:
        """Returns what its user would call the row that `rows` yields in this place, from 1."""


class TableInput(FileInput):
    """Gives each row as a JSON object that holds its prompt.

    A table with a column named prompt or messages is written for halfbyte, so its other columns
    may be settings. Where flags name the columns, the others are the user's data.

    Attributes:
        fields: The names under which columns are read, by the columns' places.
    """

    def __init__(self, file: io.BufferedReader, name: str, job: BatchJob, kind: FormatName) -> None:
        self._prompt, self._name = job.columns, name
        self._followed: deque[list[Any]] | None = None
        self.kind = kind
        self.table: Table
        if kind == "parquet":
            from halfbyte.batch.tables.parquet import ParquetTable  # slow to import

            self.table = ParquetTable(file, name)
        else:
            self.table = DelimitedTable(file, name, job.encoding, job.delimiter, self._count_wanted)
        self.fields = self._choose_fields(job.ignore_fields)
        super().__init__(file, name, job.encoding)

    def whole_rows(self) -> Iterator[list[Any]]:
        yield from self.table.rows(range(len(self.table.columns)))
        self.check_unchanged()

    def follow(self) -> Iterator[list[Any]]:
        """Gives the whole rows that `lines` reads from now on, once it has read them."""
        self._followed = deque()
        return iter(self._followed.popleft, None)

    def place_of(self, number: int) -> str:
        return f"Row {self.table.row_number(number)}"

    def _read(self) -> Iterator[Line]:
        rows = self.table.rows([*self.fields]) if self._followed is None else self._following()
        for number, cells in enumerate(rows, 1):
            record = dict(zip(self.fields.values(), cells, strict=True))
            try:
                record = {name: self._value(name, cell) for name, cell in record.items()}
                yield Line(number, json.dumps(self._request(record)))
            except RequestError as error:
                yield Line(number, "", str(error))

    def _following(self) -> Iterator[list[Any]]:
        assert self._followed is not None
        for row in self.whole_rows():
            self._followed.append(row)
            yield [row[place] for place in self.fields]

    def _request(self, record: JsonObject) -> JsonObject:
        if self._prompt.names:
            return self._prompt.apply(record)
        if not any(map(record.get, _USUAL_COLUMNS)):
            raise RequestError("The row has no prompt.")
        return record

    def _value(self, name: str, cell: Any) -> Any:
        is_typed, value = self.kind == "parquet", plain(cell)
        if not is_typed:
            value = cell.strip().replace("\r\n", "\n").replace("\r", "\n") or None
        is_setting = not self._prompt.names and name not in TEXT_FIELDS
        if not (is_setting or (self._prompt.column and folded(name) == "messages")):
            return value
        # Parquet has types for all but JSON whose shape varies, and a stop string may be "5".
        openings = ("[", "{") if is_typed else ("[", '"') if name in _STOPS else ""
        if isinstance(value, str) and value.startswith(openings):
            with suppress(ValueError, RecursionError):
                value = json.loads(value.lower() if value.isalpha() else value)
        # pandas makes floats of the whole numbers in a column with gaps.
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def _count_wanted(self, cells: Sequence[str]) -> int:
        wanted = self._prompt.names or _USUAL_COLUMNS
        return len(set(map(folded, cells)) & set(map(folded, wanted)))

    def _choose_fields(self, ignored: Sequence[str]) -> dict[int, str]:
        columns = self.table.columns
        known = set(map(folded, columns)) & (READ_FIELDS - set(map(folded, ignored)))
        if not (self._prompt.names or known.intersection(_USUAL_COLUMNS)):
            raise BatchError(
                f"{self._name} has no column named prompt, only {listing(map(repr, columns), 20)}. "
                "Name one with --column or several in --prompt-template; or give --delimiter, or "
                "--format text if every line is a prompt."
            )
        try:
            places = sorted({find(name, columns) for name in self._prompt.names or known})
        except RequestError as error:
            raise BatchError(f"{self._name}: {error}") from None
        others = known - {*map(folded, self._prompt.names), *_USUAL_COLUMNS}
        if others and self._prompt.names:
            logger.info("Only the named columns are read, and not %s.", listing(others))
        elif others:
            logger.info(
                "These columns are read too, unless in --ignore-fields: %s.", listing(others)
            )
        return {at: columns[at] if self._prompt.names else folded(columns[at]) for at in places}


def plain(value: Any) -> Any:
    """Returns a Parquet value as JSON data. Bytes are text, but in a data set's images."""
    match value:
        case {"bytes": bytes(image)}:
            return f"data:image/*;base64,{base64.b64encode(image).decode()}"
        case dict():
            return {str(key): plain(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case bytes():
            return value.decode(errors="backslashreplace")
        case float() if not math.isfinite(value):  # JSON has neither, and NaN means missing
            return None if math.isnan(value) else str(value)
        case None | str() | int() | float():
            return value
    return str(value)


@dataclass
class TableRows(JsonLines):
    """Answers a row with its new cells alone, as a line of JSON."""

    def failure(self, line: Line, error: HalfbyteError) -> str:
        return json_line({"error": str(error)})

    def _answered(self, line: Line, fields: JsonObject) -> str:
        cells = {
            name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return json_line(cells)

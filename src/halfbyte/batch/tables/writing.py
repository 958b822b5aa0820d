"""Writes a table back, with each row's answer in new columns after its own."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

from halfbyte.batch.columns import as_text, folded
from halfbyte.batch.formats import json_line
from halfbyte.batch.job import BatchJob
from halfbyte.batch.order import ReorderBuffer
from halfbyte.batch.output import StreamWriter, encode
from halfbyte.batch.tables.delimited import DelimitedTable, delimited_row
from halfbyte.batch.tables.rows import TableInput, plain
from halfbyte.batch.values import LineResult

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_LISTS = ("tool_calls", "alternatives")  # whose cells hold JSON


class TableWriter:
    """Writes `kind`: a table's format, or JSON Lines. `reasons` says that the model may think."""

    def __init__(self, source: TableInput, job: BatchJob, kind: str, *, reasons: bool) -> None:
        self._source, self._kind = source, kind
        read = set(map(folded, source.fields.values()))
        wanted = {
            "generated_text": True,
            "finish_reason": True,
            "reasoning": reasons
            and (job.prompting.chat or source.kind == "parquet" or "messages" in read),
            "tool_calls": "tools" in read,
            "score": job.with_score,
            "alternatives": job.decoding.n_best > 1,
            "error": True,
        }
        self._added = [name for name in wanted if wanted[name]]
        self._names = _distinct(source.table.columns, self._added, repeats=kind in _DELIMITERS)
        self._delimiter, self._mark = _DELIMITERS.get(kind), ""
        if self._delimiter and isinstance(table := source.table, DelimitedTable):
            self._delimiter = (kind == source.kind and table.delimiter) or self._delimiter
            self._mark = "\ufeff" * table.marked

    def write(self, out: BinaryIO, answers: Iterable[LineResult]) -> None:
        source, cells = self._source, (json.loads(answer.output) for answer in answers)
        if self._kind != "parquet":
            out.write(encode(self._header()))
            for row, new in zip(source.whole_rows(), cells, strict=True):
                out.write(encode(self._row(row, new)))
            return
        from halfbyte.batch.tables.parquet import ParquetTable, write_parquet  # slow to import

        rows = source.table if isinstance(source.table, ParquetTable) else source.whole_rows()
        write_parquet(out, rows, self._names, self._added, cells)
        source.check_unchanged()

    def streaming(self, stream: StreamWriter) -> Callable[[LineResult], None]:
        """Writes the header, and returns a function that writes each row as its turn comes."""
        rows, order = self._source.follow(), ReorderBuffer[str]()
        stream.write(self._header())

        def add(answer: LineResult) -> None:
            for cells in order.put(answer.line, answer.output):
                stream.write(self._row(next(rows), json.loads(cells)))

        return add

    def _header(self) -> str:
        if not self._delimiter:
            return ""
        return self._mark + delimited_row([*self._names, *self._added], self._delimiter)

    def _row(self, row: list[Any], new: dict[str, Any]) -> str:
        if not self._delimiter:
            new |= {name: json.loads(new[name]) for name in _LISTS if name in new}
            return json_line(dict(zip(self._names, map(plain, row), strict=True)) | new)
        cells = [*map(plain, row), *map(new.get, self._added)]
        return delimited_row(map(as_text, cells), self._delimiter)


def _distinct(columns: Sequence[str], added: Sequence[str], *, repeats: bool) -> list[str]:
    """Returns the columns' names, with `input_` before each one that is taken."""
    names: list[str] = []
    for name in columns:
        if name in added or (name in names and not repeats):
            while name in (*columns, *added, *names):
                name = f"input_{name}"
        names.append(name)
    return names

"""Parquet files, read and written a batch of rows at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from halfbyte.batch.values import BatchError

_BATCH_ROWS = 1024


class ParquetTable:
    """The rows of a Parquet file, with their values' own types."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self._name = name
        with self._reading():
            self._file = pq.ParquetFile(file, pre_buffer=False)  # or it holds all it has read
        self.schema = self._file.schema_arrow
        self.columns: list[str] = self.schema.names

    def batches(self) -> Iterator[Any]:
        with self._reading():
            yield from self._file.iter_batches(_BATCH_ROWS, use_threads=False)

    def rows(self, places: Sequence[int]) -> Iterator[list[Any]]:
        """Yields these columns of each row."""
        with self._reading():
            for batch in self.batches():
                columns = (_values(batch.column(place)) for place in places)
                yield from map(list, zip(*columns, strict=True))

    def row_number(self, number: int) -> int:
        return number

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise BatchError(
                f"{self._name} cannot be read as Parquet: {reason}. Save or download it again."
            ) from None


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # through its shortest digits, so that 0.1 stays 0.1
        column = column.cast(pa.string()).cast(pa.float64())
    elif (kind := _with_dates_as_text(column.type)) != column.type:
        column = column.cast(kind)
    return list(column.to_pylist())


def _with_dates_as_text(kind: Any) -> Any:
    """Python's own dates cannot hold nanoseconds or distant years."""

    def inner(field: Any) -> Any:
        return field.with_type(_with_dates_as_text(field.type))

    if pa.types.is_struct(kind):
        return pa.struct(list(map(inner, kind)))
    if pa.types.is_list(kind):
        return pa.list_(inner(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    return pa.string() if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else kind


def write_parquet(
    out: BinaryIO,
    source: ParquetTable | Iterable[list[str]],
    names: Sequence[str],
    added: Sequence[str],
    answers: Iterator[Mapping[str, Any]],
) -> None:
    """Writes a table, or rows of text, under these `names`, and the answers in `added` columns."""
    if isinstance(source, ParquetTable):
        fields = [field.with_name(name) for field, name in zip(source.schema, names, strict=True)]
        batches, metadata = (batch.columns for batch in source.batches()), source.schema.metadata
    else:
        fields, metadata, rows = [pa.field(name, pa.string()) for name in names], None, iter(source)
        chunks = iter(lambda: list(itertools.islice(rows, _BATCH_ROWS)), [])
        batches = (list(zip(*chunk, strict=True)) for chunk in chunks)
    fields += [pa.field(name, pa.float64() if name == "score" else pa.string()) for name in added]
    with pq.ParquetWriter(out, schema := pa.schema(fields, metadata)) as writer:
        for columns in batches:
            due = list(itertools.islice(answers, len(columns[0])))
            new = [[answer.get(name) for answer in due] for name in added]
            writer.write_batch(pa.record_batch([*columns, *new], schema=schema))

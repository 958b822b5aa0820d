"""Writes a checkpoint's folder, which appears whole or not at all."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from halfbyte.errors import SettingError
from halfbyte.quant.stored import DTYPES
from halfbyte.quant.weight import Array

SHARD_BYTES = 4 << 30
_PARTIAL = ".halfbyte-partial"
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Gives an empty folder to fill, whose files become `output`'s unless an error is raised.

    A run that is killed leaves that folder behind, and the next one clears it.
    """
    exists = output.is_dir()
    if any(path.name != _PARTIAL for path in output.iterdir()) if exists else output.exists():
        raise SettingError(f"{output} already exists and is not empty; give another --output.")
    # An empty folder may be a mount point, which nothing can be renamed to.
    stage = output / _PARTIAL if exists else output.with_name(f".{output.name}{_PARTIAL}")
    stage.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            fcntl.flock(
                stack.enter_context((stage / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise SettingError(f"Another run is writing {output}; give another --output.") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # as on Lustre
                raise
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        shutil.rmtree(files := stage / "files", ignore_errors=True)
        files.mkdir()
        yield files
        for path in filter(Path.is_file, files.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if not exists:
            files.rename(output)
            return
        # Nothing loads without the config, so it goes last.
        for path in sorted(files.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(output / path.name)


class ShardWriter:
    """Writes safetensors files, holding no tensor in memory once it is added."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: list[list[str]] = []  # the names in each finished one
        self._headers: dict[str, dict[str, Any]] = {}
        # By item size, since the format allows no padding and PyTorch needs alignment.
        self._bodies: dict[int, IO[bytes]] = {}
        self._total_bytes = 0

    def add(self, name: str, values: Array) -> None:
        held = sum(body.tell() for body in self._bodies.values())
        if held and held + values.nbytes > SHARD_BYTES:
            self._end_shard()
        if values.itemsize not in self._bodies:
            self._bodies[values.itemsize] = TemporaryFile(dir=self._folder)  # noqa: SIM115
        body = self._bodies[values.itemsize]
        self._headers[name] = {
            "dtype": _TYPE_NAMES[values.dtype],
            "shape": values.shape,
            "data_offsets": [body.tell(), body.tell() + values.nbytes],
        }
        body.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._total_bytes += values.nbytes

    def finish(self) -> int:
        """Gives the files their usual names and any index. Returns the tensors' size in bytes."""
        self._end_shard()
        count, places = len(self._shards), dict[str, str]()
        for number, names in enumerate(self._shards, 1):
            file = f"model{f'-{number:05}-of-{count:05}' * (count > 1)}.safetensors"
            (self._folder / str(number)).rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        return self._total_bytes

    def close(self) -> None:
        while self._bodies:
            with suppress(OSError):  # a full disk has been reported already
                self._bodies.popitem()[1].close()

    def _end_shard(self) -> None:
        for entry in self._headers.values():
            size = DTYPES[entry["dtype"]].itemsize
            start = sum(body.tell() for other, body in self._bodies.items() if other > size)
            entry["data_offsets"] = [start + offset for offset in entry["data_offsets"]]
        header = json.dumps({"__metadata__": {"format": "pt"}, **self._headers}).encode()
        header += b" " * (-len(header) % 8)
        self._shards.append(list(self._headers))
        with (self._folder / str(len(self._shards))).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for _, body in sorted(self._bodies.items(), reverse=True):
                body.seek(0)
                shutil.copyfileobj(body, file, 1 << 20)
        self._headers = {}
        self.close()

"""Small containers, written by each format's own library."""

import gguf
import numpy as np
import safetensors.numpy

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource

ARRAYS = {
    "a.weight": np.arange(64 * 3, dtype=np.float16).reshape(3, 64),
    "b.weight": np.arange(40, dtype=np.int32).reshape(2, 4, 5),
    "norm": np.arange(5, dtype=np.float32),
}


class Bytes:
    """A `ByteSource` that counts what is read, and fails on a range outside the file."""

    def __init__(self, data, name="model.bin"):
        self.name, self.size, self._data = name, len(data), bytes(data)
        self.reads = []

    def read(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size
        self.reads.append(length)
        return self._data[offset : offset + length]

    def map(self, offset, length):
        return np.frombuffer(self.read(offset, length), np.uint8)


def opened(path):
    return open_container(FileSource(path))


def safetensors_bytes():
    return safetensors.numpy.save(ARRAYS, {"format": "pt"})


def write_gguf(path, tokens=("a", "é", ""), alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(2)
    writer.add_rope_freq_base(1e6)
    writer.add_add_bos_token(True)
    writer.add_token_list(list(tokens))
    writer.add_token_scores([0.5, -1.0, 2.0])
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("q.weight", gguf.quantize(ARRAYS["a.weight"], kind), raw_dtype=kind)
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

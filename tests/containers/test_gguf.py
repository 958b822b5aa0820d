import gguf
import numpy as np
import pytest

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.gguf import TENSOR_TYPES
from halfbyte.checkpoint.containers.gguf_parts import gguf_part_names, join_gguf_parts
from halfbyte.errors import CheckpointError
from tests.containers.files import ARRAYS, Bytes, opened, write_gguf


@pytest.fixture
def data(tmp_path):
    return bytearray(write_gguf(tmp_path / "x.gguf").read_bytes())


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "x.gguf", split_max_tensors=2, small_first_shard=True)
    return [opened(tmp_path / name) for name in gguf_part_names("x-00002-of-00003.gguf")]


def test_the_type_table_is_that_of_llama_cpp():
    for number, entry in TENSOR_TYPES.items():
        if entry[0] == "Q2_0":  # newer than the gguf package
            continue
        kind = gguf.GGMLQuantizationType(number)
        assert entry == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_it_reads_what_its_library_wrote(tmp_path, alignment):
    container = opened(write_gguf(tmp_path / "x.gguf", alignment=alignment))
    metadata = container.metadata
    assert metadata["llama.block_count"] == 2
    assert metadata["llama.rope.freq_base"] == 1e6
    assert metadata["tokenizer.ggml.add_bos_token"] is True
    assert metadata["tokenizer.ggml.tokens"] == ["a", "é", ""]
    assert metadata["tokenizer.ggml.scores"].tolist() == [0.5, -1, 2]
    quantized = container.tensors["q.weight"]
    assert (quantized.dtype, quantized.shape, quantized.read().shape) == ("Q4_0", (3, 64), (3, 36))
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(container.tensors[name].read(), array, strict=True)


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    tokens = [f"Ġtoken{number}" for number in range(128_000)]
    source = Bytes(write_gguf(tmp_path / "x.gguf", tokens).read_bytes())
    assert open_container(source).metadata["tokenizer.ggml.tokens"] == tokens
    assert len(source.reads) <= 4


def test_padding_after_the_last_tensor_is_optional(data):
    end = len(data) - 12  # the last tensor has 20 bytes of its 32
    for padding in (0, 12, 4096):
        tensor = open_container(Bytes(data[:end] + bytes(padding))).tensors["norm"]
        np.testing.assert_array_equal(tensor.read(), ARRAYS["norm"])
    with pytest.raises(CheckpointError, match=f"have {end} bytes but has {end - 1}"):
        open_container(Bytes(data[: end - 1]))


@pytest.mark.parametrize(("number", "message"), [(200, "type 200"), (31, "Q4_0_4_4")])
def test_an_unknown_type_is_refused_with_its_tensor(data, number, message):
    data[data.index(b"q.weight") + len("q.weight") + 4 + 2 * 8] = number
    with pytest.raises(CheckpointError, match=rf"q\.weight has .*{message}"):
        open_container(Bytes(data))


@pytest.mark.parametrize(
    ("version", "message"), [(b"\1\0\0\0", "version 1"), (b"\0\0\0\3", "big-endian")]
)
def test_other_versions_are_refused(data, version, message):
    data[4:8] = version
    with pytest.raises(CheckpointError, match=message):
        open_container(Bytes(data))


def test_parts_join_into_one(parts):
    whole = join_gguf_parts(parts)
    assert whole.metadata["llama.block_count"] == 2
    assert whole.tensors.keys() == {"q.weight", *ARRAYS}
    np.testing.assert_array_equal(whole.tensors["norm"].read(), ARRAYS["norm"])


@pytest.mark.parametrize("order", [[0], [0, 1], [0, 2, 1], [0, 1, 1]])
def test_parts_that_were_renamed_are_refused(parts, order):
    with pytest.raises(CheckpointError, match=r"holds part \d of 3"):
        join_gguf_parts([parts[index] for index in order])


def test_parts_of_another_split_are_refused(parts):
    del parts[2].tensors["norm"]
    with pytest.raises(CheckpointError, match="hold 4 tensors, but they hold 3"):
        join_gguf_parts(parts)


def test_part_names():
    assert gguf_part_names("q4/x-00002-of-00002.gguf")[0] == "q4/x-00001-of-00002.gguf"
    for name in ("x.gguf", "sha256-1f", "x-00001-of-00000.gguf"):
        assert gguf_part_names(name) == [name]

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared
from halfbyte.quant.schemes import plan_matrix
from tests.support import corpus
from tests.support.packers import InMemory, decode, plan

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"] + [
    f"Q{n}_K" for n in range(2, 7)
]


def random_blocks(name, count):
    """Random bytes, but for blocks in which they spell an infinite scale."""
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(0).integers(
        0, 256, (2 * count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[is_finite][:count], blocks[~is_finite]


def as_parts(name, rows):
    kind = gguf.GGMLQuantizationType[name]
    return {
        "weight": InMemory(
            "proj.weight", rows, name, gguf.quant_shape_from_byte_shape(rows.shape, kind)
        )
    }


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("blocks_in_a_row", [1, 3])
def test_random_blocks_decode_as_the_reference_does(name, blocks_in_a_row):
    rows = random_blocks(name, 33)[0].reshape(33 // blocks_in_a_row, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert_array_equal(decode(as_parts(name, rows)), expected)


def test_a_matrix_of_several_slabs():
    rows = random_blocks("Q4_K", 4000)[0].reshape(1000, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType.Q4_K)
    assert_array_equal(decode(as_parts("Q4_K", rows)), expected)


@pytest.mark.parametrize("name", TYPES)
def test_every_block_that_is_not_finite_is_refused(name):
    bad = random_blocks(name, 200)[1]
    assert len(bad) > 4
    for block in bad:
        with pytest.raises(CheckpointError, match=r"proj\.weight has NaN or infinity"):
            decode(as_parts(name, block[None]))


@pytest.mark.parametrize("name", TYPES)
def test_planned_bytes_are_those_of_the_codes_and_factors(name):
    planned = plan(as_parts(name, random_blocks(name, 12)[0].reshape(3, -1)))
    weight = planned.load()
    factors = sum(f.values.nbytes for key, f in weight.factors.items() if key != "zero")
    assert planned.nbytes == weight.codes().size * weight.bits // 8 + factors
    assert np.shares_memory(weight.fields[0].data, planned.codes.read())


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_S", "TQ1_0", "MXFP4"])
def test_other_types_are_refused_by_name(name):
    tensor = InMemory("proj.weight", np.zeros((1, 66), np.uint8), name, (1, 256))
    with pytest.raises(CheckpointError, match=rf"proj\.weight has GGUF type {name}"):
        plan({"weight": tensor})


@pytest.mark.parametrize("case", corpus.cases("gguf"), ids=corpus.name_of)
def test_files_from_llama_cpp_decode_as_the_reference_does(case):
    tensors = open_container(FileSource(case.path)).tensors
    matrices = [t for t in gguf.GGUFReader(case.path).tensors if len(t.shape) == 2]
    assert matrices
    for reference in matrices:
        planned = plan_matrix({"weight": tensors[reference.name]}, (None, None), Declared())
        expected = gguf.dequantize(reference.data, reference.tensor_type)
        assert_array_equal(planned.load().dequantize(), expected)

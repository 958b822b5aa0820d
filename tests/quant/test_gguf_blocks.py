import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared
from halfbyte.quant.schemes import plan_matrix
from halfbyte.runtime.outliers import columns_of
from tests.quant.test_take_inputs import choices
from tests.support import corpus
from tests.support.packers import InMemory, decode, pack_rows, plan

PLANAR_TYPES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "TQ2_0"),
    *(f"Q{n}_K" for n in range(2, 7)),
]
GRID_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
TYPES = PLANAR_TYPES + GRID_TYPES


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


@pytest.mark.parametrize("name", ["Q4_K", "IQ1_M"])
def test_a_matrix_of_several_slabs(name):
    rows = random_blocks(name, 5000)[0].reshape(1000, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert_array_equal(decode(as_parts(name, rows)), expected)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_every_entry_of_a_grid_is_the_references(name):
    rows = random_blocks(name, 2000)[0]
    weight = plan(as_parts(name, rows)).load()
    assert len(np.unique(weight.indices())) == len(weight.codebook.entries)
    assert_array_equal(weight.dequantize(), gguf.dequantize(rows, gguf.GGMLQuantizationType[name]))


def test_mxfp4_keeps_every_exponent_in_one_byte():
    rows = np.random.default_rng(0).integers(0, 256, (84, 3, 17), np.uint8)
    rows[..., 0] = np.arange(252).reshape(84, 3)  # above these, weights overflow
    parts = as_parts("MXFP4", rows.reshape(84, -1))
    expected = gguf.dequantize(rows.reshape(84, -1), gguf.GGMLQuantizationType.MXFP4)
    assert_array_equal(decode(parts), expected)
    assert plan(parts).nbytes == rows.nbytes
    assert plan(parts).load().scale.values.itemsize == 1
    rows[5, 1, 0] = 255
    with pytest.raises(CheckpointError, match=r"proj\.weight has NaN or infinity"):
        decode(as_parts("MXFP4", rows.reshape(84, -1)))


def test_nvfp4_is_multiplied_by_the_scale_beside_it():
    blocks = np.random.default_rng(0).integers(0, 256, (20, 3, 36), np.uint8)
    blocks[..., :4] &= 0xFE  # not NaN
    rows = blocks.reshape(20, -1)
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType.NVFP4)
    parts = as_parts("NVFP4", rows)
    assert_array_equal(decode(parts), expected)
    assert_array_equal(decode({**parts, "scale": np.float32([0.25])}), expected / 4)


@pytest.mark.parametrize(
    ("name", "bits", "levels"), [("Q1_0", 1, [-1, 1]), ("Q2_0", 2, range(-1, 3))]
)
def test_types_that_are_a_scale_and_a_stream_of_codes(name, bits, levels):
    """The gguf package cannot decode these, so the blocks are written as ggml describes them."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 1 << bits, (6, 128 // bits))
    d = rng.normal(size=(6, 1)).astype(np.float16)
    rows = np.hstack([d.view(np.uint8), pack_rows(codes, bits, np.uint8)]).reshape(2, -1)
    expected = (np.float32(levels)[codes] * d).reshape(2, -1)
    assert_array_equal(decode({"weight": InMemory("w", rows, name, expected.shape)}), expected)


@pytest.mark.parametrize("name", TYPES)
def test_every_block_that_is_not_finite_is_refused(name):
    bad = random_blocks(name, 200)[1]
    assert len(bad) > 4
    for block in bad:
        with pytest.raises(CheckpointError, match=r"proj\.weight has NaN or infinity"):
            decode(as_parts(name, block[None]))


@pytest.mark.parametrize("name", PLANAR_TYPES)
def test_planned_bytes_are_those_of_the_codes_and_factors(name):
    planned = plan(as_parts(name, random_blocks(name, 12)[0].reshape(3, -1)))
    weight = planned.load()
    factors = sum(f.values.nbytes for key, f in weight.factors.items() if key != "zero")
    assert planned.nbytes == weight.codes().size * weight.bits // 8 + factors
    assert np.shares_memory(weight.fields[0].data, planned.codes.read())


@pytest.mark.parametrize("name", GRID_TYPES)
def test_any_rows_and_inputs_of_a_grid_are_exact(name):
    rows = random_blocks(name, 12)[0].reshape(6, -1)
    whole = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    weight = plan(as_parts(name, rows)).load()
    order = np.array([4, 0, 5, 1])
    for inputs in choices(512):
        taken = weight.take_rows(order).take_inputs(inputs)
        assert_array_equal(taken.dequantize(), whole[order][:, inputs])
        assert_array_equal(
            taken.take_inputs(slice(0, None, 3)).dequantize(), whole[order][:, inputs][:, ::3]
        )
    assert weight.take_inputs(slice(96, 352)).input_index is None
    channels = np.array([3, 200, 511], np.int32)
    assert_array_equal(columns_of(weight, channels), whole[:, channels])


@pytest.mark.parametrize("name", ["TQ1_0", "Q8_K"])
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

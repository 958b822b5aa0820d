"""GGUF's smallest types take the room that they have in the file, and multiply as gguf decodes."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from halfbyte.backends.cpu.packing import pack
from halfbyte.native import open_device
from halfbyte.quant.weight import Factor
from tests.quant.test_gguf_blocks import GRID_TYPES, as_parts, random_blocks
from tests.quant.test_take_inputs import choices
from tests.support.corpus import relative_error
from tests.support.packers import plan
from tests.support.weights import with_codebook


@pytest.mark.parametrize("name", [*GRID_TYPES, "MXFP4"])
def test_a_matrix_takes_what_the_plan_says_and_its_file_has(name):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    rows = np.zeros((64, 768 // weights * size), np.uint8)
    planned = plan(as_parts(name, rows))
    assert pack(open_device(1), planned.load()).nbytes == planned.nbytes
    # IQ1_M hides its float16 scale among scales of three bits, which take four here.
    assert planned.nbytes == (rows.nbytes * 58 // 56 if name == "IQ1_M" else rows.nbytes)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_a_shard_that_ends_within_a_block_takes_only_its_share(name):
    weight, device = with_codebook(np.random.default_rng(0), (2048, 768), name), open_device(1)
    half = pack(device, weight.take_inputs(slice(384, 768)))
    assert half.nbytes < 0.55 * pack(device, weight).nbytes


@pytest.mark.parametrize("name", GRID_TYPES)
def test_every_weight_of_any_shard_is_the_references(backend_for, name):
    rows = random_blocks(name, 3 * 37)[0].reshape(37, -1)
    whole = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    weight, ops = plan(as_parts(name, rows)).load(), backend_for()
    order = np.random.default_rng(0).permutation(37)[:35]
    for inputs in choices(768):
        linear = ops.load_linear([weight.take_rows(order).take_inputs(inputs)])
        found = ops.embed(linear, np.arange(35, dtype=np.int32))
        np.testing.assert_array_equal(found, whole[order][:, inputs])


@pytest.mark.parametrize("name", GRID_TYPES)
def test_fast_precision_does_not_round_a_grids_levels(backend_for, name):
    weight, ops = with_codebook(np.random.default_rng(0), (20, 256), name), backend_for("fast")
    found = ops.linear(np.eye(256, dtype=np.float32), ops.load_linear([weight]))
    expected = weight.dequantize().T
    # The ones all round alike, which changes nothing but the result's size.
    assert relative_error(found * np.linalg.norm(expected) / np.linalg.norm(found), expected) < 1e-5


def test_descriptions_that_do_not_fit_their_codebook_are_refused(backend_for):
    good = with_codebook(np.random.default_rng(0), (5, 256), "IQ2_S")
    for bad, reason in [
        (replace(good, fields=good.fields[:1]), "do not fit their codebook"),
        (replace(good, signs=replace(good.signs, row_bits=good.signs.row_bits + 800)), "outside"),
        (replace(good, subscale=Factor(good.subscale.values + 1, 16)), "odd"),
        (replace(good, zero=good.scale), "only scales"),
    ]:
        with pytest.raises(ValueError, match=reason):
            backend_for().load_linear([bad])

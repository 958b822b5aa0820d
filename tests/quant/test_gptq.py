import numpy as np
import pytest
from numpy.testing import assert_array_equal

from halfbyte.errors import CheckpointError
from tests.support.packers import decode, gptq, grouped, plan, rounded

V1 = {"quant_method": "gptq"}
V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("version", "settings"), [(1, V1), (2, V2)])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
def test_every_width_and_version_decodes_exactly(bits, version, settings, act_order, symmetric):
    matrix = grouped(96, 160, bits, 32, symmetric, act_order)
    assert symmetric or (matrix.zeros == 0).any()  # the zeros that wrap in version 1
    planned = plan(gptq(matrix, version), (96, 160), **settings)
    assert (planned.bits, planned.group_size, planned.act_order) == (bits, 32, act_order)
    assert planned.notes == ()
    weight = planned.load()
    assert_array_equal(weight.dequantize(), matrix.weight)
    assert (weight.input_index is not None) == act_order
    assert (weight.zero.values.shape[1] == 1) == symmetric


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int64])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_words_may_have_any_width(dtype, bits):
    matrix = grouped(bits=bits)
    assert_array_equal(decode(gptq(matrix, dtype=dtype), **V1), matrix.weight)


@pytest.mark.parametrize("g_idx", [False, True])
@pytest.mark.parametrize("desc_act", [False, True])
def test_one_group_a_row(g_idx, desc_act):
    matrix = grouped(group_size=-1)
    planned = plan(gptq(matrix, g_idx=g_idx), group_size=-1, desc_act=desc_act, **V1)
    assert (planned.group_size, planned.notes) == (None, ())
    assert_array_equal(planned.load().dequantize(), matrix.weight)


@pytest.mark.parametrize(("g_idx", "act_order"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("inputs", [200, 576, 960])  # 960 is also 8 groups of 120
@pytest.mark.parametrize("settings", [{}, {"group_size": 128}])
def test_the_last_group_may_be_short(g_idx, act_order, inputs, settings):
    matrix = grouped(8, inputs, group_size=128, act_order=act_order)
    assert_array_equal(decode(gptq(matrix, g_idx=g_idx), **settings, **V1), matrix.weight)


@pytest.mark.parametrize("arrange", [np.sort, np.array])
@pytest.mark.parametrize("used", [[0, 1, 2, 3], [0, 3], [0, 1], [2]])
def test_groups_may_be_uneven_or_empty(arrange, used):
    matrix = grouped()
    matrix.group_of = arrange(np.random.default_rng(0).choice(used, 256))
    assert_array_equal(decode(gptq(matrix), **V1), matrix.weight)


def test_an_index_that_was_never_filled_in_means_consecutive_groups():
    matrix = grouped()
    planned = plan(gptq(matrix) | {"g_idx": np.zeros(256, np.int32)}, **V1)
    assert "never filled in" in planned.notes[0]
    assert_array_equal(planned.load().dequantize(), matrix.weight)


@pytest.mark.parametrize("group", [-1, 4, 2**31 - 1])
def test_an_index_outside_the_scales_is_refused(group):
    parts = gptq(grouped())
    parts["g_idx"][7] = group
    with pytest.raises(CheckpointError, match=rf"proj\.g_idx names group {group}"):
        plan(parts, **V1)


def test_act_order_without_its_index_is_refused():
    parts = gptq(grouped(act_order=True), g_idx=False)
    with pytest.raises(CheckpointError, match=r"no g_idx .* act-order"):
        plan(parts, desc_act=True, **V1)


def test_static_groups_need_no_index():
    matrix = grouped()
    found = decode(gptq(matrix, g_idx=False), desc_act=True, static_groups=True, **V1)
    assert_array_equal(found, matrix.weight)


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"bits": 8}, "bits 8, but the tensors have 4"),
        ({"group_size": 128}, "group_size 128, but the tensors have 64"),
        ({"group_size": -1}, "group_size -1, but the tensors have 64"),
        ({"desc_act": False}, "no act-order"),
        ({"quant_method": "awq"}, "quant_method awq, but the tensors have gptq"),
        ({"checkpoint_format": "gptq_v2"}, "checkpoint_format gptq_v2, but the tensors have gptq"),
    ],
)
def test_tensors_outrank_the_config(settings, note):
    matrix = grouped(symmetric=True, act_order=True)
    planned = plan(gptq(matrix), (32, 256), **V1 | settings)
    assert [note in text for text in planned.notes] == [True]
    assert_array_equal(planned.load().dequantize(), matrix.weight)


def test_an_ambiguous_group_size_needs_the_config():
    matrix = grouped(inputs=192, group_size=96)
    parts = gptq(matrix, g_idx=False)
    with pytest.raises(CheckpointError, match=r"proj\.scales .* 96 or 128, but the config says 32"):
        plan(parts, group_size=32, **V1)
    assert_array_equal(decode(parts, group_size=96, **V1), matrix.weight)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("group_size", [32, 128])
def test_with_no_settings_the_weights_tell_the_version(version, bits, group_size):
    matrix = rounded(bits=bits, group_size=group_size)
    planned = plan(gptq(matrix, version))
    assert "gptq_v2" in planned.notes[0]
    assert_array_equal(planned.load().dequantize(), matrix.weight)


@pytest.mark.parametrize("seed", range(5))
def test_with_no_settings_and_no_evidence_it_is_version_1(seed):
    matrix = grouped(seed=seed)
    assert_array_equal(decode(gptq(matrix)), matrix.weight)


@pytest.mark.parametrize("matrix", [rounded(bits=3), grouped(bits=3, symmetric=True)])
def test_early_gptqmodel_3_bit_zeros(matrix):
    parts = gptq(matrix, version=2)
    words = parts["qzeros"].view(np.uint32)
    for first, offset in enumerate([0x24924924, 0x92492492, 0x49249249]):
        words[:, first::3] -= offset
    assert_array_equal(decode(parts, **V1), matrix.weight)


@pytest.mark.parametrize(
    ("packing", "version"),
    [("auto_round:auto_gptq", 1), ("auto_round", 2), ("auto_round:gptqmodel", 2)],
)
def test_auto_round_names_the_version_by_its_packing(packing, version):
    matrix = grouped()
    matrix.scales[::2] *= -1
    parts = gptq(matrix, version, g_idx=False)
    found = decode(parts, quant_method="auto-round", packing_format=packing)
    assert_array_equal(found, matrix.weight)


def test_a_symmetric_first_group_does_not_speak_for_the_rest():
    matrix = grouped()
    matrix.zeros[:, 0] = 8
    assert_array_equal(decode(gptq(matrix), sym=True, **V1), matrix.weight)


def test_per_layer_exceptions_are_no_disagreement():
    rules = {"+:.*down_proj": {"bits": 8, "group_size": 32}, "-:.*gate": {}}
    parts = gptq(grouped(bits=8, group_size=32))
    assert plan(parts, bits=4, group_size=128, dynamic=rules, **V1).notes == ()

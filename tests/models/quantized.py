"""A quantized checkpoint and a dense one that hold the same weights."""

from tests.checkpoint.outcomes import edit_tensors
from tests.support import packers

PACKERS = {"gptq": packers.gptq, "awq": packers.awq_gemm, "ct": packers.compressed_tensors}


def quantize_projections(dense, packed, scheme):
    """Replaces every projection: with 4-bit codes in `packed`, and their values in `dense`."""
    with edit_tensors(dense) as values, edit_tensors(packed) as tensors:
        for seed, name in enumerate([name for name in values if "_proj" in name]):
            shape = tensors.pop(name).shape
            matrix = packers.grouped(*shape, 4, 32, True, act_order=scheme == "gptq", seed=seed)
            matrix.scales /= 4
            values[name] = matrix.weight
            parts = PACKERS[scheme](matrix)
            tensors.update({name.replace("weight", part): v for part, v in parts.items()})

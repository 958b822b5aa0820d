"""Recognises a module's scheme from the names, types and shapes of its tensors."""

from collections.abc import Callable, Mapping

from halfbyte.quant import (
    awq,
    bitsandbytes,
    compressed_tensors,
    dense,
    fp8,
    gguf,
    gptq,
    mlx,
    mxfp4,
    nvfp4,
)
from halfbyte.quant.declared import Declared
from halfbyte.quant.module import Module, matrix_shape, refusal
from halfbyte.quant.planned import ExpectedShape, PlannedMatrix
from halfbyte.quant.stored import DTYPES, FLOATS, StoredTensor

Scheme = Callable[[Module], PlannedMatrix]

_ANOTHER = "Use a GPTQ, AWQ, GGUF, bitsandbytes or compressed-tensors version of this model."

# Any other method may give familiar names and shapes another meaning.
_METHODS = (
    *("gptq", "awq", "auto-round", "bitsandbytes", "compressed-tensors"),
    *("fp8", "fbgemm-fp8", "modelopt", "mxfp4"),
)

# These serve only to quantize activations or the KV cache.
_HARMLESS_PARTS = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub"),
    *("output_scale", "output_zero_point", "activation_scale", "qscale_act"),
    *("k_scale", "v_scale"),
)

_BESIDE_PACKED = {"weight_shape", "weight_global_scale"}

_UNSUPPORTED_PARTS = {
    "codebooks": "AQLM",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "W_q": "HQQ",
    "B": "Marlin",
    "Qidxs": "QuIP#",
    "weight._data": "Quanto",
    "weight_scales": "EETQ",
    "weight_scale_2": "ModelOpt's NVFP4",
    "scale_packed": "compressed-tensors' marlin-24",
    "bitmask": "compressed-tensors' sparse bitmask",
}


def plan_matrix(
    parts: Mapping[str, StoredTensor], expected: ExpectedShape, declared: Declared
) -> PlannedMatrix:
    """Plans a linear layer or an embedding from its tensors, keyed by part, all but `bias`.

    Every part is used, known to be harmless, or the reason for a `CheckpointError`.
    """
    module = Module(parts, expected, declared)
    _refuse_unsupported(module)
    planned = _recognise(module)(module)
    for part in parts:
        if part not in module.taken and part not in _HARMLESS_PARTS:
            raise refusal(
                parts[part],
                f"has no place in a {planned.scheme} matrix, and ignoring it could change results",
                _ANOTHER,
            )
    return planned


def _refuse_unsupported(module: Module) -> None:
    parts, method = module.parts, module.declared.method
    first = next(iter(parts.values()))
    is_plain = list(parts) == ["weight"] and first.dtype in FLOATS
    if method is not None and method not in _METHODS and not is_plain:
        raise refusal(first, f"is quantized with {method}, which is not supported", _ANOTHER)
    for part, tensor in parts.items():
        if name := _UNSUPPORTED_PARTS.get(part):
            raise refusal(tensor, f"is quantized with {name}, which is not supported", _ANOTHER)
        if part == "weight_scale" and tensor.dtype in mxfp4.SCALE_TYPES and "weight" in parts:
            raise refusal(tensor, "is in MXFP8 or a form of MXFP4 that is not supported", _ANOTHER)
        if tensor.dtype not in DTYPES and (
            part != "weight" or tensor.dtype not in gguf.BLOCK_TYPES
        ):
            raise refusal(
                tensor,
                f"has GGUF type {tensor.dtype}, which is not supported",
                f"Use a file made of {', '.join(gguf.BLOCK_TYPES)}, F16 or BF16.",
            )


def _recognise(module: Module) -> Scheme:
    parts = module.parts
    if "qweight" in parts or "qzeros" in parts:
        return _gptq_or_awq(module)
    if "weight_packed" in parts or ("weight" not in parts and parts.keys() & _BESIDE_PACKED):
        if module.take("weight_packed").dtype != "U8":
            return compressed_tensors.plan_packed
        is_mx = module.take("weight_scale").dtype in mxfp4.SCALE_TYPES
        return mxfp4.plan_packed if is_mx else nvfp4.plan
    if "blocks" in parts or ("weight" not in parts and module.declared.method == "mxfp4"):
        return mxfp4.plan_blocks
    weight = module.take("weight")
    if weight.dtype in gguf.BLOCK_TYPES:
        return gguf.plan
    if "biases" in parts:
        return mlx.plan_affine
    if weight.dtype == "U32":
        return mlx.plan_floats if module.take("scales").dtype == "U8" else mlx.plan_affine
    if weight.dtype == "U8" or any(
        part == "weight.absmax" or part.startswith(bitsandbytes.STATE_PREFIX) for part in parts
    ):
        return bitsandbytes.plan_4_bit
    if "SCB" in parts or (weight.dtype == "I8" and module.declared.method == "bitsandbytes"):
        return bitsandbytes.plan_8_bit
    if weight.dtype == "I8":
        return compressed_tensors.plan_int8
    if weight.dtype in fp8.CODE_TYPES:
        return fp8.plan
    return compressed_tensors.plan_uncompressed if "weight_scale" in parts else dense.plan


def _gptq_or_awq(module: Module) -> Scheme:
    """Tells GPTQ from AWQ, which use the same names but pack along different axes."""
    qweight = module.take("qweight")
    rows, columns = matrix_shape(qweight)
    scale_rows, scale_columns = matrix_shape(module.take("scales"))
    if qweight.dtype == "I16" and scale_columns == 4 * rows:
        zeros = module.parts.get("qzeros")
        if zeros is None or zeros.dtype in FLOATS:
            return awq.plan_gemv_fast
    if "g_idx" in module.parts and columns == scale_columns:
        return gptq.plan
    if rows == scale_rows and (columns != scale_columns or module.expected == (rows, 8 * columns)):
        return awq.plan_gemv
    if columns == scale_columns:
        return gptq.plan
    if 8 * columns == scale_columns:
        return awq.plan_gemm
    raise refusal(
        module.parts["scales"],
        f"has shape {[scale_rows, scale_columns]} beside a qweight of {[rows, columns]}, "
        "which is no layout of GPTQ or AWQ",
    )

"""Every key that a quantizer is known to write into a quantization config.

A key is listed only if `declared.py` obeys it, the tensors show what it says, or it tells how the
weights were calibrated or which kernel should run them. Writers borrow each other's keys and
formats, so any of these may appear under any method.
"""

import re
from collections.abc import Iterator, Mapping

from halfbyte.quant.declared import Settings, mlx_rules, subsections

_BY_WRITER = {
    "AutoGPTQ": """
        bits group_size desc_act static_groups sym true_sequential damp_percent quant_method
        checkpoint_format is_marlin_format model_name_or_path model_file_base_name""",
    "GPTQ-for-LLaMa": "wbits groupsize",
    "GPTQModel": """
        method format meta dynamic lm_head pack_dtype pack_impl damp_auto_increment mse hyb_act
        act_group_aware v2 v2_alpha v2_memory_device gptaq foem hessian fallback failsafe smooth
        smoother weight_scale_method block_size compress_statistics""",
    "AutoAWQ": "w_bit q_group_size zero_point version modules_to_not_convert",
    "auto-round": """
        autoround_version provider backend extra_config regex_config layer_config scale_dtype
        quant_block_list to_quant_block_names block_name_to_quantize supported_types amp dataset
        batch_size train_bs seqlen nsamples n_samples nblocks n_blocks iters lr minmax_lr sampler
        seed gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_full_range
        enable_norm_bias_tuning enable_quanted_input use_quant_input not_use_best_mse
        dynamic_max_gap super_bits super_group_size act_bits act_group_size act_sym act_dynamic
        act_data_type static_kv_dtype static_kv_granularity static_attention_dtype
        static_attention_granularity attention_input_activations fp8_dtype_flavor""",
    "transformers, for GPTQ and AWQ": """
        tokenizer model_seqlen pad_token_id max_input_length cache_block_outputs use_cuda_fp16
        module_name_preceding_first_block modules_in_block_to_quantize disable_exllama
        disable_exllamav2 use_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse""",
    "transformers, for bitsandbytes": """
        load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
        bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold
        llm_int8_skip_modules llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload""",
    "transformers, AutoFP8 and model makers, for FP8": """
        activation_scheme activation_scale_ub fmt weight_block_size ignored_layers dequantize
        modules_to_convert expert_dtype weight_per_tensor act_per_tensor""",
    "compressed-tensors": """
        config_groups quantization_status global_compression_ratio ignore kv_cache_scheme
        transform_config sparsity_config run_compressed use_optimized_inference""",
    "ModelOpt": """
        producer quant_algo kv_cache_quant_algo exclude_modules quantized_layers has_zero_point""",
    "Mistral": """
        qformat_weight qscheme_weight qscheme_act qdynamic_act block_size_out block_size_in""",
    "publishers, for their own records": "name_or_path _name_or_path transformers_version",
}
_KEYS = frozenset(key for keys in _BY_WRITER.values() for key in keys.split())

# The parts of compressed-tensors' config, which ModelOpt and auto-round imitate.
_QUANTIZED = ("weights", "input_activations", "output_activations")
_GROUP_KEYS = frozenset(("targets", "format", *_QUANTIZED))
_ARGUMENT_KEYS = frozenset(
    (
        *("num_bits", "symmetric", "group_size", "block_structure", "dynamic", "actorder"),
        *("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "has_zero_point"),
    )
)
_SPARSITY_KEYS = frozenset(
    (
        *("format", "global_sparsity", "sparsity_structure", "targets", "ignore"),
        "registry_requires_subclass",
    )
)

# Another value of one of these keys could give the same tensors another meaning.
_VALUES = {
    "weight_scale_semantics": "inverse",
    "scale_fmt": "float|ue8m0",
    "data_type": r"(\w+_)?(int|fp|float|bf|bfloat)(\d\w*|_\w+)?",
    "packing_format": r"auto_round|.*(gptq|awq|exllama|triton|llm_compressor|fp|fake).*",
    "mode": "affine|mxfp4|mxfp8|nvfp4",  # MLX's
    "type": "int|float",
    "strategy": "tensor|channel|group|block|token|tensor_group|attn_head",
}

# Weights that these methods have packed are refused, and plain ones owe nothing to their settings.
_UNREAD_METHODS = ("aqlm", "eetq", "exl2", "hqq", "quanto", "torchao")


def unknown_settings(settings: Settings) -> Iterator[tuple[str, object]]:
    """Yields each key, at any depth, that is set to something that halfbyte does not know."""
    if settings.get("quant_method") in _UNREAD_METHODS:
        return
    by_module = mlx_rules(settings)
    yield from _unknown(settings, _KEYS.union(by_module))
    for rule in by_module.values():
        yield from _unknown(rule, _KEYS)
    for key in ("dynamic", "extra_config", "quantized_layers"):
        for rule in subsections(settings, key):
            yield from _unknown(rule, _KEYS)
    for group in subsections(settings, "config_groups"):
        yield from _unknown(group, _GROUP_KEYS)
        for key in _QUANTIZED:
            yield from _unknown(group.get(key), _ARGUMENT_KEYS)
    yield from _unknown(settings.get("sparsity_config"), _SPARSITY_KEYS)


def _unknown(section: object, known: frozenset[str]) -> Iterator[tuple[str, object]]:
    for key, value in section.items() if isinstance(section, Mapping) else ():
        is_usual = key in _VALUES and re.fullmatch(_VALUES[key], str(value).strip().lower())
        if value and key not in known and not is_usual:
            yield key, value

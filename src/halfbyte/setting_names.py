"""The generation settings of OpenAI, vLLM, TGI, llama.cpp and transformers, under all their names.

Whatever reads a request obeys each of these or refuses it by name. A name that is not here is
unknown or cannot change an answer, as `store` and `cache_prompt` cannot.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Setting(NamedTuple):
    """One setting.

    Attributes:
        names: Its synonyms, with halfbyte's own name first.
        neutral: The values that ask for nothing, and so need no support.
        tunes: The setting that this one only adjusts. It asks for nothing while that one is off.
    """

    names: tuple[str, ...]
    neutral: tuple[object, ...] = ()
    tunes: str | None = None

    def asks_nothing(self, value: object, beside: Mapping[str, object]) -> bool:
        """Says whether a value is without effect, given the other fields of its request."""
        if value is None or value in self.neutral:
            return True
        if self.tunes is None:
            return False
        tuned = GENERATION_SETTINGS[self.tunes]
        switches = [beside[name] for name in tuned.names if beside.get(name) is not None]
        return bool(switches) and all(switch in tuned.neutral for switch in switches)


def _row(names: str, *neutral: object, tunes: str | None = None) -> Setting:
    return Setting(tuple(names.split()), neutral, tunes)


# llama.cpp's default order, and those that its web page has sent.
_USUAL_SAMPLERS = (
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["top_k", "typ_p", "top_p", "min_p", "temperature"],
    *("edskypmxt", "edkypmxt", "dkypmxt"),
)

_ROWS = (
    # Length and ending
    _row("max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict"),
    _row("min_tokens min_new_tokens", 0),
    _row("max_length"),
    _row("min_length", 0),
    _row("max_time"),
    _row("t_max_predict_ms", -1, 0),
    _row("t_max_prompt_ms", -1, 0),
    _row("n_indent", 0),
    _row("stop stop_sequences stop_sequence stop_strings", []),
    _row("stop_token_ids eos_token_id", []),
    _row("ignore_eos ignore_eos_token", False),
    _row("stopping_criteria", []),
    _row("repetition_detection"),
    _row("exponential_decay_length_penalty"),
    _row("forced_bos_token_id"),
    _row("forced_eos_token_id"),
    # Drawing a token
    _row("do_sample"),
    _row("temperature"),
    _row("seed"),
    _row("top_k", 0, -1),
    _row("top_p", 1),
    _row("min_p", 0),
    _row("typical_p typ_p", 1),
    _row("top_h"),
    _row("tfs_z", 1),
    _row("top_n_sigma", -1, 0),
    _row("epsilon_cutoff", 0),
    _row("eta_cutoff", 0),
    _row("min_keep", 0, 1),
    _row("samplers", [], *_USUAL_SAMPLERS),
    _row("dynatemp_range", 0),
    _row("dynatemp_exponent", 1, tunes="dynatemp_range"),
    _row("mirostat mirostat_mode", 0),
    _row("mirostat_tau", 5, tunes="mirostat"),
    _row("mirostat_eta", 0.1, tunes="mirostat"),
    _row("xtc_probability", 0),
    _row("xtc_threshold", 0.1, tunes="xtc_probability"),
    _row("adaptive_target", -1),
    _row("adaptive_decay", 0.9, tunes="adaptive_target"),
    _row("guidance_scale", 1),
    _row("negative_prompt_ids"),
    _row("dola_layers"),
    _row("penalty_alpha", 0),
    _row("assistant_ensemble_weight"),
    _row("watermark", False),
    _row("watermarking", False),
    _row("watermarking_config"),
    _row("logits_processors logits_processor", []),
    _row("trace_decode_token_ids", []),
    # Penalties and bans
    _row("repetition_penalty repeat_penalty", 1),
    _row("repeat_last_n", -1, tunes="repetition_penalty"),
    _row("penalize_nl", True, tunes="repetition_penalty"),
    _row("presence_penalty", 0),
    _row("frequency_penalty", 0),
    _row("encoder_repetition_penalty", 1),
    _row("no_repeat_ngram_size", 0),
    _row("encoder_no_repeat_ngram_size", 0),
    _row("dry_multiplier", 0),
    _row("dry_base", 1.75, tunes="dry_multiplier"),
    _row("dry_allowed_length", 2, tunes="dry_multiplier"),
    _row("dry_penalty_last_n", -1, 0, tunes="dry_multiplier"),
    _row("dry_sequence_breakers", ["\n", ":", '"', "*"], tunes="dry_multiplier"),
    _row("logit_bias", {}, []),
    _row("sequence_bias", [], {}),
    _row("allowed_token_ids"),
    _row("prefix_allowed_tokens_fn"),
    _row("bad_words", []),
    _row("bad_words_ids", []),
    _row("suppress_tokens", []),
    _row("begin_suppress_tokens", []),
    # Several outputs, and beam search
    _row("n num_return_sequences n_cmpl", 1),
    _row("best_of", 1),
    _row("num_beams beam_width", 1),
    _row("use_beam_search", False),
    _row("length_penalty", 1, tunes="num_beams"),
    _row("early_stopping", False, tunes="num_beams"),
    _row("num_beam_groups", 1),
    _row("diversity_penalty", 0),
    _row("constraints", []),
    _row("force_words_ids", []),
    # Structured output
    _row("response_format", {"type": "text"}),
    _row("structured_outputs guided_decoding"),
    _row("json_schema guided_json"),
    _row("regex guided_regex"),
    _row("choice guided_choice"),
    _row("grammar guided_grammar", ""),
    _row("grammar_lazy", False),
    _row("grammar_triggers", []),
    _row("structural_tag"),
    _row("whitespace_pattern guided_whitespace_pattern"),
    _row("disable_any_whitespace", False),
    _row("disable_additional_properties", False),
    # The prompt
    _row("add_special_tokens"),
    _row("truncate_prompt_tokens truncate"),
    _row("truncation_side", "left"),
    _row("token_healing", False),
    _row("suffix input_suffix", ""),
    _row("input_prefix", ""),
    _row("input_extra", []),
    _row("prompt_embeds"),
    _row("images image_data", []),
    _row("multi_modal_data multimodal_data", {}, []),
    _row("mm_processor_kwargs", {}),
    _row("media_io_kwargs", {}),
    _row("cache_salt"),
    # Chats
    _row("chat_template"),
    _row("chat_template_kwargs", {}),
    _row("generation_prompt", ""),
    _row("system system_prompt", ""),
    _row("documents", []),
    _row("tools", []),
    _row("tool_choice", "none", "auto"),
    _row("tool_prompt", ""),
    _row("parse_tool_calls", True),
    _row("functions", []),
    _row("function_call", "none"),
    _row("web_search_options"),
    _row("reasoning_effort"),
    _row("include_reasoning", True),
    _row("reasoning_format", "auto", "deepseek"),
    _row("thinking_token_budget thinking_budget_tokens", -1),
    _row("reasoning_budget_tokens reasoning_budget", -1),
    _row("verbosity", "medium"),
    _row("modalities", ["text"]),
    _row("audio"),
    # What the reply holds
    _row("echo", False),
    _row("return_full_text", False),
    _row("include_stop_str_in_output"),
    _row("skip_special_tokens", True),
    _row("preserved_tokens", []),
    _row("detokenize", True),
    _row("logprobs", False),
    _row("top_logprobs", 0),
    _row("top_n_tokens", 0),
    _row("n_probs", 0),
    _row("post_sampling_probs", False),
    _row("prompt_logprobs"),
    _row("logprob_token_ids", []),
    _row("prompt_logprob_token_ids", []),
    _row("details", False),
    _row("decoder_input_details", False),
    _row("return_token_ids return_tokens", False),
    _row("return_tokens_as_token_ids", False),
    _row("return_token_offsets", False),
    _row("return_prompt_text", False),
    _row("response_fields", []),
    _row("output_scores", False),
    _row("output_logits", False),
    _row("output_attentions", False),
    _row("output_hidden_states", False),
    # The engine
    _row("adapter_id", ""),
    _row("lora", []),
    _row("priority", 0),
    _row("kv_transfer_params", {}),
    _row("ec_transfer_params", {}),
    _row("vllm_xargs extra_args", {}),
)

GENERATION_SETTINGS: Mapping[str, Setting] = {name: row for row in _ROWS for name in row.names}

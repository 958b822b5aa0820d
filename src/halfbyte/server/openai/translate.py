"""From the fields that completions and chat share to `Sampling` and `Options`."""

import reprlib

from halfbyte.frontend.values import Options
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.server.bodies import FieldError, check_limit
from halfbyte.server.openai.errors import UnknownModelError
from halfbyte.server.openai.requests import GenerationBody, ModelBody
from halfbyte.server.openai.structure import structure_fields
from halfbyte.server.service import ServedModel

_PLACEHOLDER_MODELS = (None, "", "tgi", "dummy")  # what TGI's clients send for "the one you have"
_LARGEST_BIAS = 100.0


def check_model(body: ModelBody, model: ServedModel) -> None:
    if body.model not in (*_PLACEHOLDER_MODELS, *model.names, model.root):
        served = ", ".join(map(repr, model.names))
        asked = reprlib.Repr()
        asked.maxstring = 200
        raise UnknownModelError(
            "model", f"{asked.repr(body.model)} does not exist here; this server has {served}."
        )


def check_request(body: GenerationBody, limits: Limits) -> None:
    """The server's limits, and rules between fields."""
    check_limit("n", body.n, limits.max_n)
    check_limit("prompt_logprobs", body.prompt_logprobs, limits.max_logprobs)
    if isinstance(body.stop, list):
        check_limit("stop", len(body.stop), limits.max_stop_sequences, "strings")
    if body.best_of not in (None, body.n):
        raise FieldError("best_of", "must equal n here; TGI's /generate picks the best of several.")
    if body.stream_options is not None and not body.stream:
        raise FieldError("stream_options", "is only for streams; set stream to true.")
    if body.prompt_logprobs is not None and body.stream:
        raise FieldError("prompt_logprobs", "cannot be streamed; set stream to false.")
    if body.truncate_prompt_tokens == 0:
        raise FieldError("truncate_prompt_tokens", "must be at least 1, or -1 for what fits.")


def to_sampling(
    body: GenerationBody,
    limits: Limits,
    *,
    logprobs: int | None,
    prompt_logprobs: int | None,
    default_max_tokens: int | None = None,
    forced_call: bool = False,
) -> Sampling:
    """A forced tool call leaves no content, so `response_format` has nothing to govern."""
    if forced_call:
        body = body.model_copy(update={"response_format": None})
    lengths = (body.max_completion_tokens, body.max_tokens, default_max_tokens)
    biases = {
        int(token): max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS))
        for token, bias in (body.logit_bias or {}).items()
    }
    return Sampling(
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        typical_p=body.typical_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=biases or None,
        allowed_token_ids=body.allowed_token_ids,
        bad_words=body.bad_words,
        max_tokens=next((length for length in lengths if length is not None), None),
        min_tokens=body.min_tokens,
        seed=body.seed,
        stop=body.stop,
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        **structure_fields(body, limits.max_schema_bytes),
    )


def to_options(body: GenerationBody, sampling: Sampling, max_model_len: int) -> Options:
    truncate = body.truncate_prompt_tokens
    if truncate == -1:
        truncate = max(max_model_len - (sampling.max_tokens or 1), 1)
    return Options(
        truncate=truncate,
        keep_stop_text=body.include_stop_str_in_output,
        skip_special_tokens=body.skip_special_tokens,
        cache_salt=body.cache_salt,
    )

"""From TGI's parameters to generations, by TGI's rules and defaults and not the checkpoint's."""

import re
from typing import TypeVar

from halfbyte.errors import RequestError
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Options
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.server.bodies import FieldError, check_limit, check_size
from halfbyte.server.service import Service
from halfbyte.server.tgi.requests import GenerateBody, Parameters, grammar_fields

T = TypeVar("T")
_COUNTED_NEW_TOKENS = 1024  # TGI 3 asks for no more room than this, whatever `max_new_tokens` is
_INLINE_IMAGE = re.compile(r"!\[\]\((?:data:image/|https?://)")  # TGI shows a model these


def prepare_generations(service: Service, body: GenerateBody, stream: bool) -> list[Generation]:
    """One for each of `best_of`."""
    parameters, frontend = body.parameters, service.frontend
    if not body.inputs:
        raise FieldError("inputs", "cannot be empty.")
    if frontend.takes_images and _INLINE_IMAGE.search(body.inputs):
        raise FieldError(
            "inputs", "holds an image as ![](URL); send it to /v1/chat/completions as image_url."
        )
    _check_ranges(parameters)
    _check_limits(parameters, service.limits)
    _check_combinations(parameters, stream)
    ids = frontend.encode(body.inputs, any_length=parameters.truncate is not None)
    ids = truncated(ids, parameters)
    grammar = parameters.grammar
    scored = stream or parameters.detailed or parameters.best_of > 1
    sampling = Sampling(
        temperature=(parameters.temperature or 1.0) if parameters.samples else 0.0,
        top_k=parameters.top_k or 0,
        top_p=parameters.top_p or 1.0,
        typical_p=parameters.typical_p or 1.0,
        min_p=0.0,
        repetition_penalty=parameters.repetition_penalty or 1.0,
        presence_penalty=0.0,
        frequency_penalty=0.0,
        seed=parameters.seed,
        max_tokens=_new_tokens(parameters.max_new_tokens, len(ids), frontend.max_model_len),
        stop=parameters.stop,
        logprobs=parameters.top_n_tokens if scored else None,
        prompt_logprobs=0 if parameters.decoder_input_details else None,
        **(grammar_fields(grammar.type, grammar.value) if grammar else {}),
    )
    options = Options(
        keep_stop_text=True,
        processed_logprobs=True,
        share_penalty=parameters.frequency_penalty or 0.0,
    )
    return frontend.prepare_all([ids], sampling, options, choices=parameters.best_of)


def truncated(tokens: list[T], parameters: Parameters) -> list[T]:
    if parameters.truncate is None:
        return tokens
    if parameters.truncate < 1:
        raise FieldError("truncate", "must be strictly positive.")
    return tokens[-parameters.truncate :]


def _new_tokens(asked: int | None, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    if min(asked or 1, _COUNTED_NEW_TOKENS) > room:
        wanted = f" and max_new_tokens is {asked}" if asked else ""
        raise RequestError(
            f"inputs has {prompt_tokens} tokens{wanted}, but input and output together must fit "
            f"in {context} tokens; shorten the input, set truncate, or ask for fewer new tokens."
        )
    return min(asked or room, room)


def _check_ranges(parameters: Parameters) -> None:
    for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens", "best_of"):
        if (value := getattr(parameters, name)) is not None and value <= 0:
            raise FieldError(name, "must be strictly positive.")
    for name in ("top_p", "typical_p"):
        if (value := getattr(parameters, name)) is not None and not 0 < value < 1:
            raise FieldError(name, "must be above 0 and below 1; leave it out for no filter.")
    for name in ("seed", "top_n_tokens"):
        if (getattr(parameters, name) or 0) < 0:
            raise FieldError(name, "cannot be negative.")
    if abs(parameters.frequency_penalty or 0) > 2:
        raise FieldError("frequency_penalty", "must be from -2 to 2.")


def _check_limits(parameters: Parameters, limits: Limits) -> None:
    check_limit("best_of", parameters.best_of, limits.max_best_of)
    check_limit("top_n_tokens", parameters.top_n_tokens, limits.max_top_n_tokens)
    check_limit("stop", len(parameters.stop), limits.max_stop_sequences, "strings")
    if parameters.grammar:
        check_size("grammar", parameters.grammar.value, limits.max_schema_bytes)


def _check_combinations(parameters: Parameters, stream: bool) -> None:
    if parameters.watermark:
        raise FieldError("watermark", "is not supported by this server; leave it out.")
    if parameters.adapter_id:
        raise FieldError("adapter_id", "is not supported; start the server with --adapter.")
    if stream and parameters.decoder_input_details:
        raise FieldError("decoder_input_details", "cannot be streamed; use /generate.")
    if parameters.best_of > 1:
        if stream:
            raise FieldError("best_of", "above 1 cannot be streamed; use /generate.")
        if not parameters.samples:
            raise FieldError("best_of", "above 1 needs sampling; set do_sample to true.")
        if parameters.seed is not None:
            raise FieldError("best_of", "above 1 cannot be given with a seed; leave one out.")

"""A custom handler for Hugging Face Inference Endpoints, in place of the transformers pipeline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, ConfigDict, Field

from halfbyte.api.bodies import (
    Body,
    FieldError,
    JsonObject,
    List,
    Strings,
    described,
    grammar_fields,
    sampling_fields,
)
from halfbyte.api.tgi import Grammar
from halfbyte.errors import RequestError
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.local import naming_prompt
from halfbyte.frontend.request import Request
from halfbyte.llm import LLM, request_path
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.text.chat.conversation import Conversation

_Input = str | list[JsonObject]

DEFAULT_NEW_TOKENS = 256  # the pipeline's
_NESTED_PARAMETERS = ("generate_kwargs", "generation_parameters")


class EndpointHandler:
    """Makes a repository's whole handler.py `from halfbyte import EndpointHandler`.

    Args:
        path: The model's folder, which the endpoint passes; or anything else that `LLM` takes.
        options: The keyword arguments of `LLM`, for a subclass to set.
    """

    def __init__(self, path: str | os.PathLike[str] = ".", **options: Any) -> None:
        self.llm = LLM(path, **options)
        self._frontend, self._local = request_path(self.llm)
        # Its callers are strangers, who may name only files under `allowed_local_media_path`.
        self._frontend.media = replace(self._frontend.media, any_file=False)

    def __call__(self, data: Mapping[str, Any]) -> list[Any]:
        """`[{"generated_text": ...}]` for a text or a chat; a list of those for a list of either.

        Raises:
            RequestError: The payload cannot be served. The endpoint makes that a 400.
        """
        payload = _Payload.parse(data)
        parameters = _Parameters.flattened(payload.parameters)
        prompts, full = payload.prompts, parameters.return_full_text
        Limits().check_sequences(len(prompts) * parameters.num_return_sequences)
        generations = []
        for index, prompt in enumerate(prompts):
            try:
                generations.append(self._prepare(prompt, parameters))
            except RequestError as error:
                raise naming_prompt(error, index, len(prompts)) from None
        self._local.complete(generations)
        results = [
            [{"generated_text": _shown(prompt, each.output.text, full)} for each in one.choices]
            for prompt, one in zip(prompts, generations, strict=True)
        ]
        return results if payload.is_batch else results[0]

    def _prepare(self, given: _Input, parameters: "_Parameters") -> Generation:
        frontend = self._frontend
        prompt = frontend.encode(given if isinstance(given, str) else Conversation(given))
        length = parameters.max_new_tokens or self._default_length(
            len(prompt.token_ids), parameters.max_length
        )
        sampling = parameters.sampling(length, frontend.defaults.temperature)
        count = parameters.num_return_sequences
        return frontend.prepare(Request([prompt], sampling, count, greedy_by_default=True))

    def _default_length(self, used: int, max_length: int | None) -> int:
        if max_length is not None and max_length <= used:
            raise FieldError(
                "max_length", f"counts the input, which has {used} tokens; use max_new_tokens."
            )
        wanted = DEFAULT_NEW_TOKENS if max_length is None else max_length - used
        return max(min(wanted, self._frontend.max_model_len - used), 1)


class _Payload(Body):
    unsupported: ClassVar = {"stream": (False,)}

    inputs: Annotated[
        str | List[str] | List[JsonObject] | List[List[JsonObject]],
        described("a string, a list of messages, or a list of either"),
    ] = Field(validation_alias=AliasChoices("inputs", "instances"))
    parameters: JsonObject = Field({})

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and not any(isinstance(x, dict) for x in self.inputs)

    @property
    def prompts(self) -> Sequence[_Input]:
        inputs: Any = self.inputs
        return list(inputs) if self.is_batch else [inputs]


class _Parameters(Body):
    """The pipeline's names and TGI's. Query arguments arrive as strings, so types are lax."""

    model_config = ConfigDict(strict=False, extra="allow")
    unsupported: ClassVar = {
        "best_of": (1,),
        "decoder_input_details": (False,),
        "details": (False,),
        "length_penalty": (1,),
        "no_repeat_ngram_size": (0,),
        "num_beams": (1,),
        "watermark": (False,),
    }

    max_new_tokens: int | None = Field(None, ge=1)
    max_length: int | None = None
    min_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Strings = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences", "stop_sequence", "stop_strings")
    )
    eos_token_id: Annotated[int | List[int], described("a token id or a list of them")] = Field([])
    grammar: Grammar | None = None
    num_return_sequences: int = Field(1, ge=1)
    return_full_text: bool = True

    @classmethod
    def flattened(cls, given: JsonObject) -> Self:
        flat = dict(given)
        for name in _NESTED_PARAMETERS:
            if not isinstance(nested := flat.pop(name, None) or {}, dict):
                raise FieldError(name, "should be a JSON object.")
            flat |= nested
        parameters = cls.parse(flat)
        without_effect = {"pad_token_id", "use_cache", *cls.unsupported}
        if unknown := sorted((parameters.model_extra or {}).keys() - without_effect):
            raise RequestError(f"These parameters are not supported: {', '.join(unknown)}.")
        return parameters

    def sampling(self, max_tokens: int, usual_temperature: float | None) -> Sampling:
        """With no `do_sample`, the checkpoint's generation config decides, as it does for `LLM`."""
        temperature = self.temperature
        if self.do_sample is False:
            temperature = 0.0
        elif self.do_sample and temperature is None:
            temperature = usual_temperature or 1.0
        ends = self.eos_token_id
        spelled_otherwise = {
            "temperature": temperature,
            "max_tokens": max_tokens,
            "min_tokens": self.min_new_tokens,
            "stop_token_ids": [ends] if isinstance(ends, int) else ends,
            "grammar": None,
            **(grammar_fields(self.grammar.type, self.grammar.value) if self.grammar else {}),
        }
        return Sampling(**sampling_fields(self) | spelled_otherwise)


def _shown(prompt: _Input, text: str, full: bool) -> object:
    if not full:
        return text
    if isinstance(prompt, str):
        return prompt + text
    return [*prompt, {"role": "assistant", "content": text}]

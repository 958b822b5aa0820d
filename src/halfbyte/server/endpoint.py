"""A custom handler for Hugging Face Inference Endpoints, in place of the transformers pipeline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, ConfigDict, Field

from halfbyte.errors import RequestError
from halfbyte.llm import LLM, Prompt, context_length, default_temperature, distrust_messages
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.server.bodies import Body, FieldError, JsonObject, List, Strings, described
from halfbyte.server.tgi.requests import Grammar, grammar_fields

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
        distrust_messages(self.llm)

    def __call__(self, data: Mapping[str, Any]) -> list[Any]:
        """`[{"generated_text": ...}]` for a text or a chat; a list of those for a list of either.

        Raises:
            RequestError: The payload cannot be served. The endpoint makes that a 400.
        """
        payload = _Payload.parse(data)
        parameters = _Parameters.flattened(payload.parameters)
        prompts = payload.prompts
        count = parameters.num_return_sequences
        Limits().check_sequences(len(prompts) * count)
        samplings = [each for prompt in prompts for each in self._samplings(prompt, parameters)]
        repeated = [prompt for prompt in prompts for _ in range(count)]
        completions = self.llm.generate(repeated, samplings)
        results = [
            {"generated_text": _shown(prompt, completion.text, parameters.return_full_text)}
            for prompt, completion in zip(repeated, completions, strict=True)
        ]
        if not payload.is_batch:
            return results
        return [results[start : start + count] for start in range(0, len(results), count)]

    def _samplings(self, prompt: Prompt, parameters: "_Parameters") -> list[Sampling]:
        length = parameters.max_new_tokens or self._default_length(prompt, parameters.max_length)
        sampling = parameters.sampling(length, default_temperature(self.llm))
        seed = sampling.seed
        return [
            replace(sampling, seed=None if seed is None else seed + index)
            for index in range(parameters.num_return_sequences)
        ]

    def _default_length(self, prompt: Prompt, max_length: int | None) -> int:
        used = len(self.llm.tokenize(prompt))
        if max_length is not None and max_length <= used:
            raise FieldError(
                "max_length", f"counts the input, which has {used} tokens; use max_new_tokens."
            )
        wanted = DEFAULT_NEW_TOKENS if max_length is None else max_length - used
        return max(min(wanted, context_length(self.llm) - used), 1)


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
    def prompts(self) -> Sequence[Prompt]:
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
        return Sampling(
            temperature=temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            max_tokens=max_tokens,
            min_tokens=self.min_new_tokens,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=[ends] if isinstance(ends, int) else ends,
            **(grammar_fields(self.grammar.type, self.grammar.value) if self.grammar else {}),
        )


def _shown(prompt: Prompt, text: str, full: bool) -> object:
    if not full:
        return text
    if isinstance(prompt, str):
        return prompt + text
    return [*prompt, {"role": "assistant", "content": text}]

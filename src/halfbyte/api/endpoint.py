"""The payloads of Hugging Face Inference Endpoints, which are the transformers pipeline's."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field

from halfbyte.api.bodies import (
    Body,
    Envelope,
    FieldError,
    Grammar,
    JsonObject,
    List,
    Strings,
    TokenIds,
    described,
    grammar_fields,
    sampling_fields,
    temperature_for,
)
from halfbyte.api.openai.replies import reasoning_fields
from halfbyte.errors import RequestError, naming_prompt
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import Conversation

_Input = str | list[JsonObject]

_DEFAULT_NEW_TOKENS = 256  # the pipeline's
_NESTED_PARAMETERS = ("generate_kwargs", "generation_parameters")
_WITHOUT_EFFECT = frozenset({"pad_token_id", "use_cache"})


class PipelineCall:
    """Translates a payload into a generation for each input, and their events into the reply."""

    def __init__(self, frontend: Frontend, data: object) -> None:
        payload = _Payload.parse(data)
        inputs: Any = payload.inputs
        self._frontend = frontend
        self._is_batch = isinstance(inputs, list) and not any(isinstance(x, dict) for x in inputs)
        self._inputs: list[_Input] = inputs if self._is_batch else [inputs]
        self._parameters = _Parameters.flattened(payload.parameters)
        Limits().check_sequences(len(self._inputs) * self._parameters.num_return_sequences)
        self.generations: list[Generation] = []
        for index, given in enumerate(self._inputs):
            try:
                self.generations.append(frontend.prepare(self._request(given)))
            except RequestError as error:
                raise naming_prompt(error, index, len(self._inputs)) from None

    def reply(self) -> list[Any]:
        """Returns the pipeline's reply, once the generations have ended."""
        results = [
            [{"generated_text": self._shown(given, each.output)} for each in one.choices]
            for given, one in zip(self._inputs, self.generations, strict=True)
        ]
        return results if self._is_batch else results[0]

    def _request(self, given: _Input) -> Request:
        frontend, parameters = self._frontend, self._parameters
        prompt = frontend.encode(given if isinstance(given, str) else Conversation(given))
        length = parameters.max_new_tokens or self._default_length(len(prompt.token_ids))
        sampling = parameters.sampling(length, frontend.defaults.temperature)
        return Request([prompt], sampling, parameters.num_return_sequences, greedy_by_default=True)

    def _default_length(self, used: int) -> int:
        max_length = self._parameters.max_length
        if max_length is not None and max_length <= used:
            raise FieldError(
                "max_length", f"counts the input, which has {used} tokens; use max_new_tokens."
            )
        usual = self._frontend.defaults.max_new_tokens or _DEFAULT_NEW_TOKENS
        wanted = usual if max_length is None else max_length - used
        return max(min(wanted, self._frontend.max_model_len - used), 1)

    def _shown(self, given: _Input, output: Output) -> object:
        if not self._parameters.return_full_text:
            return output.content
        if isinstance(given, str):
            return given + output.content
        answer = {"role": "assistant", "content": output.content}
        return [*given, answer | reasoning_fields(output.reasoning)]


class _Payload(Envelope):
    inputs: Annotated[
        str | List[str] | List[JsonObject] | List[List[JsonObject]],
        described("a string, a list of messages, or a list of either"),
    ] = Field(validation_alias=AliasChoices("inputs", "instances"))
    parameters: JsonObject = Field({})
    stream: Literal[False] = False


class _Parameters(Body):
    """The pipeline's names and TGI's. Query arguments arrive as strings, so types are lax."""

    model_config = ConfigDict(strict=False, extra="allow")
    screened: ClassVar = GENERATION_SETTINGS

    max_new_tokens: int | None = Field(None, ge=1)
    max_length: int | None = None
    min_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Strings = Field([])
    stop_token_ids: TokenIds = Field([])
    ignore_eos: bool = False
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
        if unknown := sorted((parameters.model_extra or {}).keys() - _WITHOUT_EFFECT):
            raise RequestError(f"These parameters are not supported: {', '.join(unknown)}.")
        return parameters

    def sampling(self, max_tokens: int, usual_temperature: float | None) -> Sampling:
        """Returns the settings. Without `do_sample`, the checkpoint decides whether to sample."""
        spelled_otherwise = {
            "temperature": temperature_for(self.do_sample, self.temperature, usual_temperature),
            "max_tokens": max_tokens,
            "grammar": None,
            **(grammar_fields(self.grammar.type, self.grammar.value) if self.grammar else {}),
        }
        return Sampling(**sampling_fields(self) | spelled_otherwise)

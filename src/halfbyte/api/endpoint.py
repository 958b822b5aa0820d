"""The payloads of Hugging Face Inference Endpoints, which are the transformers pipeline's."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, NonNegativeInt

from halfbyte.api.bodies import (
    Body,
    Envelope,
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
from halfbyte.engine.messages import Beams
from halfbyte.errors import FieldError, RequestError, naming_prompt
from halfbyte.frontend.events import End
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.sampling import Sampling
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt

_Input = str | list[JsonObject]
_Ids = tuple[NonNegativeInt, ...]

_DEFAULT_NEW_TOKENS = 256  # the pipeline's
# These act as a generation config's do, so they count the prompt too.
_AS_DEFAULTS = {
    "no_repeat_ngram_size",
    "min_length",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
}
_OF_THE_TOKENIZER = ("truncation", "max_length", "padding", "add_special_tokens")
_NESTED_PARAMETERS = ("generate_kwargs", "generation_parameters")
_WITHOUT_EFFECT = frozenset(
    {
        "pad_token_id",
        "use_cache",
        "cache_implementation",
        "batch_size",
        "num_workers",
        "padding",
        "return_text",
    }
    | {"clean_up_tokenization_spaces"}  # transformers does no such thing to a BPE vocabulary's text
)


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
            [
                {"generated_text": self._shown(given, *answer)}
                for choice in one.choices
                for answer in self._answers(choice)
            ]
            for given, one in zip(self._inputs, self.generations, strict=True)
        ]
        return results if self._is_batch else results[0]

    def _request(self, given: _Input) -> Request:
        frontend, parameters = self._frontend, self._parameters
        prompt = self._encode(given)
        length = parameters.max_new_tokens or self._default_length(len(prompt.token_ids))
        sampling = parameters.sampling(length, frontend.defaults.temperature)
        beams, changes = (
            parameters.beams(),
            parameters.model_dump(include=_AS_DEFAULTS, exclude_none=True),
        )
        return Request(
            [prompt],
            sampling,
            1 if beams else parameters.num_return_sequences,
            defaults=replace(frontend.defaults, **changes),
            greedy_by_default=True,
            beams=beams,
        )

    def _encode(self, given: _Input) -> EncodedPrompt:
        parameters = self._parameters
        prompt = self._frontend.encode(
            parameters.prefix + given if isinstance(given, str) else self._chat(given),
            add_special_tokens=parameters.add_special_tokens,
            any_length=parameters.truncates or bool(parameters.handle_long_generation),
        )
        ids, tokenizer, room = prompt.token_ids, self._frontend.tokenizer, self._longest_input()
        if parameters.truncates and len(ids) > (most := max(parameters.max_length or room, 1)):
            kept = most  # at the start; the rest is from the end
            if tokenizer.truncates_left:
                kept = int(isinstance(given, str) and ids[0] == tokenizer.bos_id)
            ids = ids[:kept] + ids[len(ids) - most + kept :]
        if parameters.handle_long_generation:
            ids = ids[-room:]
        if prompt.images and len(ids) < len(prompt.token_ids):
            name = "truncation" if parameters.truncates else "handle_long_generation"
            raise FieldError(name, "cannot shorten a chat that has images.")
        return replace(prompt, token_ids=ids)

    def _chat(self, messages: list[JsonObject]) -> Conversation:
        return Conversation(
            messages,
            continue_final_message=self._continues(messages),
            template_kwargs=self._parameters.tokenizer_encode_kwargs,
        )

    def _longest_input(self) -> int:
        """Returns as many tokens as leave room for the output."""
        context = self._frontend.max_model_len
        usual = self._frontend.defaults.max_new_tokens or _DEFAULT_NEW_TOKENS
        return max(context - (self._parameters.max_new_tokens or min(usual, context // 2)), 1)

    def _continues(self, messages: list[JsonObject]) -> bool:
        asked = self._parameters.continue_final_message
        ends_with_answer = bool(messages) and messages[-1].get("role") == "assistant"
        return ends_with_answer if asked is None else asked

    def _answers(self, choice: Choice) -> list[tuple[str, str | None]]:
        """Returns the content and the thought of each of a choice's outputs."""
        output = choice.output
        assert output.end is not None
        if hypotheses := output.end.hypotheses:
            return [(each.text + self._spelled(each.ending), each.reasoning) for each in hypotheses]
        ending = output.tokens[-1].id if output.end == End("stop") else None
        return [(output.content + self._spelled(ending), output.reasoning)]

    def _spelled(self, ending: int | None) -> str:
        """Returns what the pipeline shows of the token that ended an output."""
        tokenizer = self._frontend.tokenizer
        is_shown = ending in tokenizer.special_ids and self._parameters.skip_special_tokens is False
        return tokenizer.token_text(ending) if ending is not None and is_shown else ""

    def _default_length(self, used: int) -> int:
        max_length = self._parameters.max_length
        if max_length is not None and max_length <= used:
            raise FieldError(
                "max_length", f"counts the input, which has {used} tokens; use max_new_tokens."
            )
        usual = self._frontend.defaults.max_new_tokens or _DEFAULT_NEW_TOKENS
        wanted = usual if max_length is None else max_length - used
        return max(min(wanted, self._frontend.max_model_len - used), 1)

    def _shown(self, given: _Input, text: str, reasoning: str | None) -> object:
        if not self._parameters.return_full_text:
            return text
        if isinstance(given, str):
            return given + text
        *earlier, last = given if self._continues(given) else [*given, {"role": "assistant"}]
        begun = last.get("content") or ""
        content = (
            begun + text if isinstance(begun, str) else [*begun, {"type": "text", "text": text}]
        )
        return [*earlier, last | {"content": content} | reasoning_fields(reasoning)]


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
    num_beams: int = Field(1, ge=1)
    length_penalty: float = Field(1.0, ge=-20, le=20)
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int | None = Field(None, ge=0)
    min_length: int | None = Field(None, ge=0)
    bad_words_ids: tuple[Annotated[_Ids, Field(min_length=1)], ...] | None = None
    suppress_tokens: _Ids | None = None
    begin_suppress_tokens: _Ids | None = None

    prefix: str = ""
    handle_long_generation: Literal["hole"] | None = None
    tokenizer_encode_kwargs: JsonObject = Field({})  # a chat template's variables
    add_special_tokens: bool = True
    continue_final_message: bool | None = None
    truncation: bool | Literal["longest_first", "only_first", "do_not_truncate"] = False
    return_full_text: bool = True
    skip_special_tokens: bool | None = None

    @property
    def truncates(self) -> bool:
        return self.truncation not in (False, "do_not_truncate")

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
        for name in filter(parameters.tokenizer_encode_kwargs.__contains__, _OF_THE_TOKENIZER):
            raise FieldError(
                f"tokenizer_encode_kwargs.{name}", "is not read there; move it into parameters."
            )
        return parameters

    def beams(self) -> Beams | None:
        if self.num_beams == 1:
            return None
        if self.do_sample:
            raise FieldError(
                "num_beams", "above 1 searches and draws nothing; set do_sample false."
            )
        if self.stop:
            raise FieldError("num_beams", "above 1 stops only at tokens; leave stop out.")
        best, early = self.num_return_sequences, self.early_stopping
        return Beams(self.num_beams, best, self.length_penalty, early_stopping=early)

    def sampling(self, max_tokens: int, usual_temperature: float | None) -> Sampling:
        """Returns the settings. Without `do_sample`, the checkpoint decides whether to sample."""
        spelled_otherwise = {
            "temperature": temperature_for(self.do_sample, self.temperature, usual_temperature),
            "max_tokens": max_tokens,
            "grammar": None,
            **(grammar_fields(self.grammar.type, self.grammar.value) if self.grammar else {}),
        }
        return Sampling(**sampling_fields(self) | spelled_otherwise)

"""The bodies of the OpenAI routes, with vLLM's extra fields. `Sampling` checks most ranges."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints, WithJsonSchema, field_validator

from halfbyte.api.bodies import (
    Body,
    Grammar,
    JsonObject,
    List,
    SamplingBody,
    Schema,
    Strings,
    TokenIds,
    check_limit,
    check_size,
    described,
)
from halfbyte.api.json_meter import check_together
from halfbyte.options import Limits
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.chat.messages import ROLES

Count = Annotated[int, Field(ge=0)]
TokenIdKey = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,10}$")]
Biases = Annotated[
    dict[TokenIdKey, float], Field(fail_fast=True), described("a map from token ids to numbers")
]
Word = Annotated[str, StringConstraints(max_length=256)]
Message = Annotated[
    JsonObject,
    WithJsonSchema(  # for the OpenAPI document; the chat format does the checking
        {
            "type": "object",
            "properties": {
                "role": {"enum": list(ROLES)},
                "content": {"type": ["string", "array", "null"]},
                "tool_calls": {"type": "array", "items": {"type": "object"}},
                "tool_call_id": {"type": "string"},
            },
            "required": ["role"],
            "examples": [{"role": "user", "content": "Hello"}],
        }
    ),
]

_MOST_BIASES = 200_000  # above any vocabulary of these families


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Body):
    """OpenAI's {type, json_schema}, llama.cpp's {type, schema}, or TGI's {type, value}."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: JsonObject | None = None
    body: Schema | None = Field(None, alias="schema")
    value: Schema | None = None


class TextPart(Body):
    text: str


class Prediction(Body):
    """What the answer is expected to be like."""

    content: Annotated[str | List[TextPart], described("a string or a list of text parts")] = ""

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class StructuredOutputs(Body):
    screened: ClassVar = (
        "disable_additional_properties",
        "disable_any_whitespace",
        "structural_tag",
        "whitespace_pattern",
    )

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None


class ModelBody(Body):
    model: str | None = None


class GenerationBody(ModelBody, SamplingBody):
    """What completions and chat have in common, besides `Sampling`'s numbers and flags."""

    screened: ClassVar = GENERATION_SETTINGS

    n: int = Field(1, ge=1)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    request_id: str | None = Field(None, max_length=256)

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    logit_bias: Biases | None = None
    allowed_token_ids: List[int] | None = None
    bad_words: List[Word] = Field([], max_length=1024)

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Strings = Field(default=[])
    stop_token_ids: TokenIds = Field([])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    prediction: Prediction | None = None

    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    choice: List[str] | None = None
    grammar: Annotated[str | Grammar, described("a grammar, or TGI's {type, value}")] = ""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_reading(cls, biases: object) -> object:
        if isinstance(biases, dict):
            check_limit("logit_bias", len(biases), _MOST_BIASES, "entries")
        return None if biases == [] else biases  # llama.cpp's and TGI's are lists


class OneChoiceBody(GenerationBody):
    """A body of another protocol. It takes these settings too, if its reply has room for them."""

    n: Literal[1] = 1
    echo: Literal[False] = False
    logprobs: Literal[False] = False
    prompt_logprobs: None = None
    return_token_ids: Literal[False] = False


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | List[int] | List[str] | List[List[int]],
        described("a string, a list of token ids, or a list of either"),
    ]
    suffix: str = ""
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]


class ConversationBody(Body):
    """The fields that decide a chat's prompt. The chat format checks what is inside them."""

    screened: ClassVar[Collection[str]] = (
        "chat_template",
        "function_call",
        "functions",
        "images",
        "media_io_kwargs",
        "mm_processor_kwargs",
        "system",
        "tool_prompt",
    )

    messages: List[Message] = Field(min_length=1)
    tools: List[JsonObject] | None = None
    tool_choice: Annotated[str | JsonObject, described("a string or a JSON object")] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: List[JsonObject] | None = None
    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: str | None = None

    def conversation(self, limits: Limits) -> Conversation:
        check_size("tools", self.tools, limits.max_schema_bytes)
        check_together("The JSON in the calls' arguments", self._arguments(), limits)
        choice = self.tool_choice
        if isinstance(choice, str) and choice not in ("auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}  # TGI takes a bare name
        documents = {"documents": self.documents} if self.documents else {}
        return Conversation(
            self.messages,
            tools=self.tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs | documents,
            reasoning_effort=self.reasoning_effort,
        )

    def _arguments(self) -> Iterator[str]:
        """Yields the earlier calls' arguments that are text, which the chat format parses."""
        for calls in (message.get("tool_calls") for message in self.messages):
            for call in calls if isinstance(calls, list) else ():
                match call:
                    case {"function": {"arguments": str(arguments)}}:
                        yield arguments


class ChatBody(GenerationBody, ConversationBody):
    screened: ClassVar = GENERATION_SETTINGS

    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"  # llama.cpp's
    add_special_tokens: bool = False  # either way, a model that wants a BOS gets exactly one


class TokenizeBody(ModelBody):
    """Has `prompt`, or else `messages` and the other fields of a conversation."""

    prompt: str | None = None
    messages: List[Message] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: List[Count]

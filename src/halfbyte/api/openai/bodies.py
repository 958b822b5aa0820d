"""The bodies of the OpenAI routes, with vLLM's extra fields. `Sampling` checks most ranges."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints, WithJsonSchema, field_validator

from halfbyte.api.bodies import (
    Body,
    JsonObject,
    List,
    SamplingBody,
    Schema,
    Strings,
    check_limit,
    check_size,
    described,
)
from halfbyte.options import Limits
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
_NOT_FOR_CHAT: dict[str, tuple[object, ...]] = {
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "mm_processor_kwargs": ({},),
    "tool_prompt": ("",),
}
_NOT_FOR_GENERATION: dict[str, tuple[object, ...]] = {
    "guided_whitespace_pattern": (),
    "image_data": ([],),
    "images": ([],),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "multi_modal_data": ({},),
    "priority": (0,),
    "repetition_detection": (),
    "structural_tag": (),
    "thinking_token_budget": (),
    "truncation_side": ("left",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    body: Schema = Field(alias="schema")


class ResponseFormat(Body):
    """OpenAI's {type, json_schema}, or TGI's {type, value}."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Schema | None = None


class StructuredOutputs(Body):
    unsupported: ClassVar = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None


class ModelBody(Body):
    model: str | None = None


class GenerationBody(ModelBody, SamplingBody):
    """What completions and chat have in common, besides `Sampling`'s numbers and flags."""

    n: int = Field(1, ge=1)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    request_id: str | None = Field(None, max_length=256)

    temperature: float | None = Field(None, ge=0, le=2)
    logit_bias: Biases | None = None
    allowed_token_ids: List[int] | None = None
    bad_words: List[Word] = Field([], max_length=1024)

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Strings = Field(default=[])
    stop_token_ids: List[int] = Field([])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_reading(cls, biases: object) -> object:
        if isinstance(biases, dict):
            check_limit("logit_bias", len(biases), _MOST_BIASES, "entries")
        return biases


class CompletionBody(GenerationBody):
    unsupported: ClassVar = _NOT_FOR_GENERATION | {
        "prompt_embeds": (),
        "suffix": ("",),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    prompt: Annotated[
        str | List[int] | List[str] | List[List[int]],
        described("a string, a list of token ids, or a list of either"),
    ]
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]


class ConversationBody(Body):
    """The fields that decide a chat's prompt. The chat format checks what is inside them."""

    unsupported: ClassVar = _NOT_FOR_CHAT

    messages: List[Message] = Field(min_length=1)
    tools: List[JsonObject] | None = None
    tool_choice: Annotated[str | JsonObject, described("a string or a JSON object")] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: str | None = None

    def conversation(self, limits: Limits) -> Conversation:
        check_size("tools", self.tools, limits.max_schema_bytes)
        choice = self.tool_choice
        if isinstance(choice, str) and choice not in ("auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}  # TGI takes a bare name
        return Conversation(
            self.messages,
            tools=self.tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
        )


class ChatBody(GenerationBody, ConversationBody):
    unsupported: ClassVar = {
        **_NOT_FOR_GENERATION,
        **_NOT_FOR_CHAT,
        "audio": (),
        "modalities": (["text"],),
        "prediction": (),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True


class TokenizeBody(ModelBody):
    """Has `prompt`, or else `messages` and the other fields of a conversation."""

    prompt: str | None = None
    messages: List[Message] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: List[Count]

"""A line's own settings, which are read by the server's code and outrank the flags."""

from dataclasses import asdict, replace

from halfbyte.api.openai.replies import ChatTranslator, CompletionTranslator
from halfbyte.api.protocol import ServedModel
from halfbyte.batch.decoding import CandidateFinder
from halfbyte.batch.formats import JsonObject
from halfbyte.errors import FieldError
from halfbyte.frontend.request import Prompt, Request
from halfbyte.options import Limits
from halfbyte.sampling import STRUCTURES, Sampling
from halfbyte.setting_names import GENERATION_SETTINGS
from halfbyte.text.chat.conversation import Conversation

# The server has these, but a line's answer has no place for what they ask.
_ONLY_IN_REPLIES = frozenset(
    {"n", "best_of", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "include_reasoning"}
    | {"return_token_ids", "return_tokens_as_token_ids"}
)
_FORMATS = (*STRUCTURES, "response_format", "structured_outputs")
_IN_A_SEARCH = frozenset(
    {"max_tokens", "min_tokens", "truncate_prompt_tokens", "add_special_tokens", "cache_salt"}
    | {"chat_template_kwargs", "documents", "reasoning_effort", "skip_special_tokens"}
)


def with_defaults(given: JsonObject, flags: Sampling) -> JsonObject:
    """Returns a body in which the flags fill in the settings that it has under no name."""
    defaults = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(flags).items()
        if value != getattr(Sampling, name)
        if given.keys().isdisjoint(GENERATION_SETTINGS[name].names)
    }
    if any(given.get(name) for each in _FORMATS for name in GENERATION_SETTINGS[each].names):
        defaults.pop("json_schema", None)
    if given.get("do_sample") is True and defaults.get("temperature") == 0:
        del defaults["temperature"]
    return defaults | given


class LineSettings:
    """Makes the request of a line of JSON Lines that has settings of its own."""

    def __init__(self, finder: CandidateFinder) -> None:
        self._finder = finder
        self._model = ServedModel(finder.frontend, Limits(), ("",), "")

    def request(self, prompt: Prompt, fields: JsonObject, line_number: int) -> Request:
        is_chat = isinstance(prompt, Conversation)
        self._check(fields, is_chat=is_chat)
        body = with_defaults(fields, self._finder.request(prompt, line_number).sampling)
        if isinstance(prompt, Conversation):
            body |= {"continue_final_message": True} if prompt.continue_final_message else {}
            return ChatTranslator(self._model, body | {"messages": prompt.messages}).request()
        translator = CompletionTranslator(self._model, body | {"prompt": ""})
        if "max_tokens" not in translator.body.model_fields_set:  # that route has a default of 16
            translator.body = translator.body.model_copy(update={"max_tokens": None})
        return replace(translator.request(), prompts=[prompt])

    def _check(self, fields: JsonObject, *, is_chat: bool) -> None:
        for name in filter(GENERATION_SETTINGS.__contains__, fields):
            ours, value = GENERATION_SETTINGS[name].names[0], fields[name]
            if GENERATION_SETTINGS[name].asks_nothing(value, fields):
                continue
            if ours in _ONLY_IN_REPLIES:
                raise FieldError(name, "is for OpenAI's batch format, whose replies can show it.")
            if ours == "tools" and not is_chat:
                raise FieldError(name, 'needs the chat template; add --chat, or give "messages".')
            greedy = ours in ("temperature", "do_sample") and value == 0
            if self._finder.decoding.search and not (greedy or ours in _IN_A_SEARCH):
                raise FieldError(name, "does not apply to a beam search; give --beam-size 1.")

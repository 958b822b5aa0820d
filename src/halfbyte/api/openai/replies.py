"""/v1/completions and /v1/chat/completions, each answered with one object or a stream of chunks."""

import time
import uuid
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

from halfbyte.api.bodies import JsonObject, check_limit
from halfbyte.api.openai.bodies import ChatBody, CompletionBody, GenerationBody, StreamOptions
from halfbyte.api.openai.logprobs import Logprobs, ScoredPrompt
from halfbyte.api.openai.requests import chat_request, check_model, skips_special_tokens, to_request
from halfbyte.api.protocol import VERSION, ServedModel, Translator, event, status_of
from halfbyte.errors import ContextLengthError, FieldError, HalfbyteError
from halfbyte.frontend.events import End, Output, Token
from halfbyte.frontend.generation import Choice
from halfbyte.frontend.request import Request
from halfbyte.text.infill import Infill
from halfbyte.text.tools.parser import ToolCall

DONE = "data: [DONE]\n\n"

# The `text-generation` client fails on a stream's [DONE]. It always sends these, if only as null.
_TEXT_GENERATION_FIELDS = frozenset(
    {"repetition_penalty", "logit_bias", "top_logprobs", "n", "seed", "tools", "tool_choice"}
)
_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def describe_error(error: Exception) -> tuple[int, JsonObject]:
    """Returns the status, and vLLM's shape of an error, in which `code` is the status too."""
    status = status_of(error, refused=400, failed=500)
    kind, param = _ERROR_TYPES.get(status, "BadRequestError"), getattr(error, "param", None)
    # Clients fall back on an overflow only if it has OpenAI's own code.
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


class ChoicesTranslator(Translator):
    """What both routes put around their choices."""

    body: GenerationBody
    ends_with_done = True

    def __init__(self, model: ServedModel, body: GenerationBody, prefix: str, kind: str) -> None:
        check_model(body.model, model)
        self.model, self.body, self.streams = model, body, body.stream
        self._logprobs = Logprobs(model.frontend.tokenizer, body.return_tokens_as_token_ids)
        self._stream_options = body.stream_options or StreamOptions()
        self._begun = set[int]()  # the choices of which something has been streamed
        self._streamed_tokens = 0
        self._head: JsonObject = {
            "id": f"{prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model.names[0],
            "system_fingerprint": f"halfbyte-{VERSION}",
        }

    @abstractmethod
    def _write(self, choice: Choice, output: Output, first: bool) -> list[JsonObject]:
        """Returns a choice's fields for each chunk that `output` makes. A whole reply makes one."""

    def _about_the_prompt(self) -> JsonObject:
        """Returns the fields that stand beside the choices, or in a stream's first chunk."""
        return {}

    def reply(self) -> JsonObject:
        choices = self.generation.choices
        written = (
            {"index": index, **fields}
            for index, choice in enumerate(choices)
            for fields in self._write(choice, choice.output, first=True)
        )
        usage = self._usage(sum(choice.token_count for choice in choices))
        return self._head | {"choices": written, "usage": usage} | self._about_the_prompt()

    def stream(self, output: Output) -> str:
        index, events = output.choice, ""
        once = {} if self._begun else self._about_the_prompt()
        first = index not in self._begun
        self._begun.add(index)
        self._streamed_tokens += len(output.tokens)
        for fields in self._write(self.generation.choices[index], output, first):
            chunk, once = self._head | {"choices": [{"index": index, **fields}]} | once, {}
            if self._stream_options.continuous_usage_stats:
                chunk["usage"] = self._usage(self._streamed_tokens)
            events += event(chunk)
        return events

    def end_stream(self, error: HalfbyteError | None) -> str:
        last = ""
        if error:
            last = event(describe_error(error)[1])
        elif self._stream_options.include_usage:
            last = event(self._head | {"choices": [], "usage": self._usage(self._streamed_tokens)})
        return last + (DONE if self.ends_with_done else "")

    def _usage(self, generated: int) -> JsonObject:
        one_a_prompt = self.generation.choices[:: self.body.n]
        prompt_tokens = sum(len(choice.prompt_ids) for choice in one_a_prompt)
        cached_tokens = sum(choice.prefill.cached_tokens for choice in one_a_prompt)
        accepted = sum(choice.accepted for choice in self.generation.choices)
        drafted = sum(choice.drafted for choice in self.generation.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


class ChatTranslator(ChoicesTranslator):
    """Answers a conversation, with content or tool calls, after any reasoning."""

    body: ChatBody

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        body = ChatBody.parse(data)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(model, body, "chatcmpl", kind)
        as_tgi = body.model == "tgi"
        self.ends_with_done = not (as_tgi and data.keys() >= _TEXT_GENERATION_FIELDS)
        # TGI's client insists on these; the openai client would join the roles into one.
        self._in_every_delta = {"role": "assistant", "tool_calls": None} if as_tgi else {}

    def request(self) -> Request:
        body, limits = self.body, self.model.limits
        check_limit("top_logprobs", body.top_logprobs, limits.max_logprobs)
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true.")
        logprobs = body.top_logprobs if body.logprobs else None
        return chat_request(self.model, body, body.conversation(limits), logprobs)

    def _write(self, choice: Choice, output: Output, first: bool) -> list[JsonObject]:
        body, calls, end = self.body, output.calls, output.end
        chunks: list[JsonObject] = []
        # The role comes alone, since the openai client counts a first chunk's log-probabilities
        # twice. It waits for the first token, which benchmarks time by the first chunk.
        if first and body.stream:
            role = {"role": "assistant", "content": ""} | self._in_every_delta
            chunks.append({"delta": role, "logprobs": None, **_finish(None)})
        unparsed = body.reasoning_format == "none" and body.include_reasoning
        content = (self._echo() if first else "") + (output.text if unparsed else output.content)
        reasoning = output.reasoning if body.include_reasoning and not unparsed else None
        if not (content or reasoning or calls or end or body.logprobs or body.return_token_ids):
            return chunks

        message: JsonObject = {"content": content or (None if calls else "")}
        message |= self._in_every_delta if body.stream else {"role": "assistant"}
        message |= reasoning_fields(reasoning)
        if calls:
            message["tool_calls"] = [_call(call, body.stream) for call in calls]
        fields = {
            "delta" if body.stream else "message": message,
            "logprobs": self._logprobs.for_chat(output.tokens) if body.logprobs else None,
            **_finish(end),
        }
        if end and end.reason == "stop" and choice.has_calls:
            fields["finish_reason"] = "tool_calls"
        if body.return_token_ids:
            fields["token_ids"] = [token.id for token in output.tokens]
        return [*chunks, fields]

    def _about_the_prompt(self) -> JsonObject:
        fields: JsonObject = {}
        choice = self.generation.choices[0]
        if (count := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(choice.prompt_tokens(), count)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = choice.prompt_ids
        return fields

    def _echo(self) -> str:
        """With `echo`, an answer begins with the assistant's message that it follows."""
        last = self.body.messages[-1]
        if not self.body.echo or last.get("role") != "assistant":
            return ""
        content = last.get("content") or ""
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class CompletionTranslator(ChoicesTranslator):
    """Continues one or more prompts of text or token ids."""

    body: CompletionBody

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        super().__init__(model, CompletionBody.parse(data), "cmpl", "text_completion")
        self._prompts = self.body.prompts
        self._text_lengths = Counter[int]()  # of what each choice has written
        self._latest_prompt: ScoredPrompt | None = None
        self._held = defaultdict[int, list[Output]](list)  # by the choice that they wait for

    def request(self) -> Request:
        body, limits = self.body, self.model.limits
        check_limit("logprobs", body.logprobs, limits.max_logprobs)
        check_limit("prompt", len(self._prompts), limits.max_prompts, "entries")
        usual = self.model.frontend.defaults.max_new_tokens
        if usual and body.max_tokens and "max_tokens" not in body.model_fields_set:
            body = body.model_copy(update={"max_tokens": min(body.max_tokens, usual)})
        counts = (body.prompt_logprobs, body.logprobs if body.echo else None)
        request = to_request(
            self.model,
            body,
            self._gaps() if body.suffix else self._prompts,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
        )
        return replace(request, add_special_tokens=body.add_special_tokens)

    def _gaps(self) -> list[Infill]:
        texts = [prompt for prompt in self._prompts if isinstance(prompt, str)]
        if self.body.echo or len(texts) < len(self._prompts):
            raise FieldError("suffix", "needs a prompt of text, and no echo.")
        return [Infill(text, self.body.suffix) for text in texts]

    def stream(self, output: Output) -> str:
        """An echo's scores come with a prompt's first choice, so its others wait for that one."""
        first = output.choice - output.choice % self.body.n
        if self._echoes_scores and output.choice != first and first not in self._begun:
            self._held[first].append(output)
            return ""
        return "".join(map(super().stream, [output, *self._held.pop(output.choice, ())]))

    def streams_slowly(self, output: Output) -> bool:
        return self.body.echo and output.choice not in self._begun

    @property
    def _echoes_scores(self) -> bool:
        return self.body.echo and self.body.logprobs is not None

    def _write(self, choice: Choice, output: Output, first: bool) -> list[JsonObject]:
        body, text, end = self.body, output.text, output.end
        if not (first or text or end or body.logprobs is not None or body.return_token_ids):
            return []
        echo = self._prompt_text(choice) if first and body.echo else ""
        fields: JsonObject = {"text": echo + text, "logprobs": None, **_finish(end)}
        if body.logprobs is not None:
            echoed: Sequence[Token] = ()
            top = self._logprobs.top_for_completion(output.tokens, body.logprobs)
            if first and body.echo:
                prompt = self._prompt_of(choice)
                echoed, top = prompt.tokens, chain(prompt.top_logprobs, top)
            offsets = self._offsets(echo, echoed, output)
            tokens = [*echoed, *output.tokens]
            fields["logprobs"] = self._logprobs.for_completion(tokens, offsets, top)
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._prompt_of(choice).prompt_logprobs
        if body.return_token_ids:
            fields["token_ids"] = [token.id for token in output.tokens]
            fields["prompt_token_ids"] = choice.prompt_ids if first else None
        return [fields]

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.output.choice // self.body.n]
        if isinstance(prompt, str) and not choice.truncated:
            return prompt
        return "".join(token.text for token in self._prompt_of(choice).tokens)

    def _prompt_of(self, choice: Choice) -> ScoredPrompt:
        index = choice.output.choice
        first = self.generation.choices[index - index % self.body.n]
        if self._latest_prompt is None or self._latest_prompt.first is not first:
            self._latest_prompt = ScoredPrompt(first, self._logprobs, self.body)
        return self._latest_prompt

    def _offsets(self, echo: str, echoed: Sequence[Token], output: Output) -> list[int]:
        """Returns where each token begins in the choice's text. A hidden one takes no room."""
        widths = [len(token.text) for token in echoed]
        if echoed and not echo.startswith(echoed[0].text):
            widths[0] = 0  # a BOS that encoding added
        offsets = list(accumulate(widths, initial=0))[:-1]
        length = self._text_lengths[output.choice] + len(echo)
        for token in output.tokens:
            offsets.append(length)
            if not (token.special and skips_special_tokens(self.model, self.body)):
                length += len(token.text)
        self._text_lengths[output.choice] = length
        return offsets


def reasoning_fields(reasoning: str | None) -> JsonObject:
    """Returns a message's thought under vLLM's name, and under that of DeepSeek and llama.cpp."""
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


def _finish(end: End | None) -> JsonObject:
    return {"finish_reason": end and end.reason, "stop_reason": end and end.matched}


def _call(call: ToolCall, streamed: bool) -> JsonObject:
    place = {"index": call.index} if streamed else {}
    if call.name is None:
        return {**place, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**place, "id": call.id, "type": "function", "function": function}

"""/v1/chat/completions: a conversation, answered with content or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Finish, Token
from halfbyte.server.bodies import FieldError, JsonObject, check_limit, check_size
from halfbyte.server.openai.logprobs import Logprobs
from halfbyte.server.openai.reply import Choice, Reply, finish_fields
from halfbyte.server.openai.requests import ChatBody, Conversation
from halfbyte.server.openai.translate import check_model, check_request, to_options, to_sampling
from halfbyte.server.service import Host
from halfbyte.text.chat.request import ChatPrompt
from halfbyte.text.tools.parser import Parsed, ToolCall, ToolParser, join_calls

# The `text-generation` client fails on a stream's [DONE]. It always sends these, if only as null.
_TEXT_GENERATION_FIELDS = frozenset(
    {"repetition_penalty", "logit_bias", "top_logprobs", "n", "seed", "tools", "tool_choice"}
)


def encode_conversation(
    host: Host, conversation: Conversation, *, any_length: bool, pixels: bool
) -> ChatPrompt:
    check_size("tools", conversation.tools, host.limits.max_schema_bytes)
    choice = conversation.tool_choice
    if isinstance(choice, str) and choice not in ("auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}  # TGI takes a bare name
    return host.frontend.encode_chat(
        conversation.messages,
        any_length=any_length,
        pixels=pixels,
        tools=conversation.tools,
        tool_choice=choice,
        parallel_tool_calls=conversation.parallel_tool_calls,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        template_kwargs=conversation.chat_template_kwargs,
    )


def conversation_ids(host: Host, data: JsonObject) -> list[int]:
    conversation = Conversation.parse(data)
    return encode_conversation(host, conversation, any_length=True, pixels=False).token_ids


def prepare_chat(host: Host, data: JsonObject) -> Reply:
    body, frontend, limits = ChatBody.parse(data), host.frontend, host.limits
    check_model(body, host.model)
    check_request(body, limits)
    check_limit("top_logprobs", body.top_logprobs, limits.max_logprobs)
    if body.top_logprobs and not body.logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true.")

    prompt = encode_conversation(host, body, any_length=body.truncates, pixels=True)
    sampling = to_sampling(
        body,
        limits,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        forced_call=prompt.grammar is not None,
    )
    options = to_options(body, sampling, frontend.max_model_len)
    logprobs = Logprobs(frontend.tokenizer, body.return_tokens_as_token_ids)
    new_turn = not body.continue_final_message
    generations = frontend.prepare_all([prompt], sampling, options, chat=new_turn, choices=body.n)
    choices = [ChatChoice(each, prompt.tool_parser(), body, logprobs) for each in generations]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    old_client = body.model == "tgi" and data.keys() >= _TEXT_GENERATION_FIELDS
    return ChatReply(body, choices, "chatcmpl", kind, not old_client, logprobs=logprobs)


@dataclass(frozen=True, kw_only=True)
class ChatReply(Reply):
    """A chat has one prompt, so what is told of it stands beside the choices."""

    logprobs: Logprobs

    def about_the_prompt(self) -> JsonObject:
        fields: JsonObject = {}
        generation = self.choices[0].generation
        if (count := self.body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self.logprobs.for_prompt(generation.prompt_tokens(), count)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = generation.prompt_ids
        return fields


class ChatChoice(Choice):
    def __init__(
        self, generation: Generation, parser: ToolParser | None, body: ChatBody, logprobs: Logprobs
    ) -> None:
        self.generation = generation
        self._parser = parser
        self._body = body
        self._logprobs = logprobs
        self._started = False

    def opening(self) -> JsonObject:
        """The role alone: the openai client counts a first chunk's log-probabilities twice."""
        delta = {"role": "assistant", "content": ""} | self._in_every_delta()
        return {"delta": delta, "logprobs": None, **finish_fields(None)}

    def write(self, text: str, tokens: Sequence[Token], finish: Finish | None) -> JsonObject | None:
        body = self._body
        first, self._started = not self._started, True
        parsed = self._parse(text, ended=finish is not None)
        content = (self._echo() if first else "") + parsed.content
        per_token = body.logprobs or body.return_token_ids
        if not (content or parsed.calls or finish or per_token):
            return None

        message: JsonObject = {"content": content or (None if parsed.calls else "")}
        message |= self._in_every_delta() if body.stream else {"role": "assistant"}
        if parsed.calls:
            message["tool_calls"] = [_call(call, body.stream) for call in parsed.calls]
        fields = {
            "delta" if body.stream else "message": message,
            "logprobs": self._logprobs.for_chat(tokens) if body.logprobs else None,
            **finish_fields(finish),
        }
        if finish and finish.reason == "stop" and self._parser and self._parser.call_count:
            fields["finish_reason"] = "tool_calls"
        if body.return_token_ids:
            fields["token_ids"] = [token.id for token in tokens]
        return fields

    def _in_every_delta(self) -> JsonObject:
        """TGI's client insists on these; the openai client would join the roles into one."""
        return {"role": "assistant", "tool_calls": None} if self._body.model == "tgi" else {}

    def _parse(self, text: str, ended: bool) -> Parsed:
        if self._parser is None:
            return Parsed(text)
        parsed = self._parser.push(text)
        if not ended:
            return parsed
        rest = self._parser.flush()
        return Parsed(parsed.content + rest.content, join_calls([*parsed.calls, *rest.calls]))

    def _echo(self) -> str:
        """With `echo`, an answer begins with the assistant's message that it follows."""
        last = self._body.messages[-1]
        if not self._body.echo or last.get("role") != "assistant":
            return ""
        content = last.get("content") or ""
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _call(call: ToolCall, streamed: bool) -> JsonObject:
    place = {"index": call.index} if streamed else {}
    if call.name is None:
        return {**place, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**place, "id": call.id, "type": "function", "function": function}

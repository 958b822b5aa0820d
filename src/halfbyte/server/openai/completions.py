"""/v1/completions: prompts of text or ids, continued."""

from collections.abc import Sequence
from itertools import accumulate

from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Finish, Token
from halfbyte.server.bodies import JsonObject, check_limit
from halfbyte.server.openai.logprobs import Logprobs
from halfbyte.server.openai.reply import Choice, Reply, finish_fields
from halfbyte.server.openai.requests import CompletionBody, Prompt
from halfbyte.server.openai.translate import check_model, check_request, to_options, to_sampling
from halfbyte.server.service import Host

DEFAULT_MAX_TOKENS = 16


def prepare_completion(host: Host, data: JsonObject) -> Reply:
    body, frontend, limits = CompletionBody.parse(data), host.frontend, host.limits
    check_model(body, host.model)
    check_request(body, limits)
    check_limit("logprobs", body.logprobs, limits.max_logprobs)
    prompts = body.prompts
    check_limit("prompt", len(prompts), limits.max_prompts, "entries")
    limits.check_sequences(len(prompts) * body.n)

    prompt_counts = (body.prompt_logprobs, body.logprobs if body.echo else None)
    sampling = to_sampling(
        body,
        limits,
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in prompt_counts if count is not None), default=None),
        default_max_tokens=DEFAULT_MAX_TOKENS,
    )
    options = to_options(body, sampling, frontend.max_model_len)
    logprobs = Logprobs(frontend.tokenizer, body.return_tokens_as_token_ids)
    encoded = (
        frontend.encode(prompt, body.add_special_tokens, any_length=body.truncates)
        for prompt in prompts
    )
    generations = frontend.prepare_all(encoded, sampling, options, choices=body.n)
    choices = [
        CompletionChoice(generation, prompts[index // body.n], body, logprobs)
        for index, generation in enumerate(generations)
    ]
    return Reply(body, choices, "cmpl", "text_completion")


class CompletionChoice(Choice):
    def __init__(
        self, generation: Generation, prompt: Prompt, body: CompletionBody, logprobs: Logprobs
    ) -> None:
        self.generation = generation
        self._prompt = prompt
        self._body = body
        self._logprobs = logprobs
        self._started = False
        self._offset = 0  # where the next token's text begins

    def write(self, text: str, tokens: Sequence[Token], finish: Finish | None) -> JsonObject | None:
        body = self._body
        first, self._started = not self._started, True
        echo = self._prompt_text() if first and body.echo else ""
        scored = body.logprobs is not None
        if not (first or text or finish or scored or body.return_token_ids):
            return None
        fields: JsonObject = {"text": echo + text, "logprobs": None, **finish_fields(finish)}
        if body.logprobs is not None:
            echoed = self.generation.prompt_tokens() if first and body.echo else []
            offsets = self._offsets(echo, echoed, tokens)
            fields["logprobs"] = self._logprobs.for_completion(
                [*echoed, *tokens], offsets, body.logprobs
            )
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(
                self.generation.prompt_tokens(), body.prompt_logprobs
            )
        if body.return_token_ids:
            fields["token_ids"] = [token.id for token in tokens]
            fields["prompt_token_ids"] = self.generation.prompt_ids if first else None
        return fields

    def _prompt_text(self) -> str:
        if isinstance(self._prompt, str) and not self.generation.truncated:
            return self._prompt
        return "".join(token.text for token in self.generation.prompt_tokens())

    def _offsets(self, echo: str, echoed: Sequence[Token], tokens: Sequence[Token]) -> list[int]:
        """Where each token begins in the choice's text; one that is not shown takes no room."""
        widths = [len(token.text) for token in echoed]
        if echoed and not echo.startswith(echoed[0].text):
            widths[0] = 0  # a BOS that encoding added
        offsets = list(accumulate(widths, initial=0))[:-1]
        self._offset += len(echo)
        for token in tokens:
            offsets.append(self._offset)
            if not (token.special and self._body.skip_special_tokens):
                self._offset += len(token.text)
        return offsets

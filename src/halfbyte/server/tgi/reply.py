"""Generations as TGI reports them: one object with details, or an event for each token."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Token
from halfbyte.server.bodies import JsonObject
from halfbyte.server.job import Job
from halfbyte.server.tgi.requests import Parameters
from halfbyte.server.wire import LOWEST_LOGPROB, event, floored
from halfbyte.text.tokenizers.base import Tokenizer


def best_first(generations: Sequence[Generation]) -> list[Generation]:
    """By mean log-probability."""
    return sorted(generations, key=lambda each: -fmean(t.logprob or 0.0 for t in each.tokens))


@dataclass(frozen=True)
class Writer:
    parameters: Parameters
    tokenizer: Tokenizer
    prefix: str  # the input, under `return_full_text`

    def whole(self, best: Generation, *others: Generation) -> JsonObject:
        reply: JsonObject = {"generated_text": self.prefix + best.text}
        if self.parameters.detailed:
            reply["details"] = self._details(best)
            if others:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self.prefix + other.text, **self._details(other)}
                    for other in others
                ]
        return reply

    async def events(self, job: Job) -> AsyncIterator[str]:
        """Clients show each token's text, so nothing that follows a stop string is in it."""
        (generation,), count = job.generations, 0
        async for _, delta in job:
            assert delta.token is not None  # `max_new_tokens` is never 0
            count += 1
            shown = delta.token if delta.token.special else delta.token._replace(text=delta.text)
            fields = {"index": count, "token": _token(shown)}
            if self.parameters.top_n_tokens:
                fields["top_tokens"] = self._top(delta.token)
            fields |= {"generated_text": None, "details": None}
            if delta.finish:
                fields["generated_text"] = self.prefix + generation.text
                if self.parameters.details:
                    input_length = len(generation.prompt_ids)
                    fields["details"] = _summary(generation) | {"input_length": input_length}
            yield event(fields)

    def _details(self, generation: Generation) -> JsonObject:
        prompt = generation.prompt_tokens() if self.parameters.decoder_input_details else []
        details = _summary(generation) | {
            "prefill": [
                {"id": token.id, "text": token.text, "logprob": floored(token.logprob)}
                for token in prompt
            ],
            "tokens": [_token(token) for token in generation.tokens],
        }
        if self.parameters.top_n_tokens:
            details["top_tokens"] = [self._top(token) for token in generation.tokens]
        return details

    def _top(self, token: Token) -> list[JsonObject]:
        """The likeliest tokens, without those that a filter or a grammar ruled out."""
        tokenizer = self.tokenizer
        return [
            _token(Token(each, tokenizer.token_text(each), each in tokenizer.special_ids, logprob))
            for each, logprob in token.top
            if logprob > LOWEST_LOGPROB
        ]


def _token(token: Token) -> JsonObject:
    logprob = floored(token.logprob)
    return {"id": token.id, "text": token.text, "logprob": logprob, "special": token.special}


def _summary(generation: Generation) -> JsonObject:
    count, finish = len(generation.tokens), generation.finish
    if count == generation.request.max_tokens:  # TGI tests this first
        reason = "length"
    else:
        reason = "stop_sequence" if finish and finish.matched is not None else "eos_token"
    return {"finish_reason": reason, "generated_tokens": count, "seed": generation.seed}

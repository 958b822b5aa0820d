"""Runs a request's choices and answers with one object or a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from fastapi import Response

from halfbyte.errors import HalfbyteError
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Finish, Token
from halfbyte.server.bodies import JsonObject
from halfbyte.server.job import Job
from halfbyte.server.openai.errors import describe
from halfbyte.server.openai.requests import GenerationBody, StreamOptions
from halfbyte.server.service import Service
from halfbyte.server.wire import VERSION, event, event_stream, large_response


class Choice(ABC):
    """Writes one sequence. A whole answer is one piece, so it cannot differ from its stream."""

    generation: Generation

    def opening(self) -> JsonObject | None:
        """The fields of a chunk that goes before the first piece of a stream."""
        return None

    @abstractmethod
    def write(self, text: str, tokens: Sequence[Token], finish: Finish | None) -> JsonObject | None:
        """The choice's fields for the next piece of output; None if it has nothing to tell."""


def finish_fields(finish: Finish | None) -> JsonObject:
    reason, matched = finish or (None, None)
    return {"finish_reason": reason, "stop_reason": matched}


@dataclass(frozen=True)
class Reply:
    body: GenerationBody
    choices: Sequence[Choice]  # the n of the first prompt, then those of the next
    id_prefix: str
    kind: str  # the "object" field
    ends_with_done: bool = True

    async def send(self, service: Service) -> Response:
        job = service.submit([choice.generation for choice in self.choices])
        head = self.head(service.model.names[0])
        if self.body.stream:
            return event_stream(self._chunks(job, head))
        await job.wait()
        return await large_response(lambda: head | self.whole())

    def head(self, model_name: str) -> JsonObject:
        """The fields that a whole reply, and each chunk of a stream, begins with."""
        return {
            "id": f"{self.id_prefix}-{self.body.request_id or uuid.uuid4().hex}",
            "object": self.kind,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": f"halfbyte-{VERSION}",
        }

    def about_the_prompt(self) -> JsonObject:
        """Fields that stand beside the choices; in a stream, those of the first chunk."""
        return {}

    def whole(self) -> JsonObject:
        choices, generated = [], 0
        for index, choice in enumerate(self.choices):
            generation = choice.generation
            fields = choice.write(generation.text, generation.tokens, generation.finish)
            choices.append({"index": index, **(fields or {})})
            generated += len(generation.tokens)
        return {"choices": choices, "usage": self._usage(generated), **self.about_the_prompt()}

    async def _chunks(self, job: Job, head: JsonObject) -> AsyncIterator[str]:
        options = self.body.stream_options or StreamOptions()
        generated, opened, once = 0, set(), self.about_the_prompt()
        try:
            async for index, delta in job:
                choice, tokens = self.choices[index], [delta.token] if delta.token else []
                # Not before the first token: benchmarks time that by the first chunk.
                opening = None if index in opened else choice.opening()
                opened.add(index)
                generated += len(tokens)
                for fields in filter(
                    None, (opening, choice.write(delta.text, tokens, delta.finish))
                ):
                    chunk = head | {"choices": [{"index": index, **fields}]} | once
                    once = {}
                    if options.continuous_usage_stats:
                        chunk["usage"] = self._usage(generated)
                    yield event(chunk)
            if options.include_usage:
                yield event(head | {"choices": [], "usage": self._usage(generated)})
        except HalfbyteError as error:
            yield event(describe(error)[1])
        if self.ends_with_done:
            yield "data: [DONE]\n\n"

    def _usage(self, generated: int) -> JsonObject:
        prompts = [choice.generation for choice in self.choices[:: self.body.n]]
        prompt_tokens = sum(len(each.prompt_ids) for each in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

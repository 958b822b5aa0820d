"""What the Python interface returns: whole outputs, and streams of their text."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

from halfbyte.frontend.events import FinishReason
from halfbyte.frontend.generation import Choice


@dataclass(frozen=True)
class Completion:
    """One prompt's output.

    Attributes:
        text: All that the model wrote, without special tokens or the stop string.
        token_ids: Every token that was generated, the one that ended the output included.
        logprobs: One for each of `token_ids`, from the model's own distribution, before
            temperature and penalties. None unless `Sampling.logprobs` is set.
        finish_reason: "stop" for an end token or a stop string, "length" for a limit, or
            "tool_calls" if the model has ended its turn with calls.
        top_logprobs: For each of `token_ids`, the likeliest ids and their log-probabilities.
        prompt_logprobs: One for each token of the prompt, the first being None. None unless
            `Sampling.prompt_logprobs` is set.
        prompt_top_logprobs: Like `top_logprobs`, for the prompt.
        cached_tokens: How much of the prompt was found in the cache.
        reasoning: The thought that came before the answer in a chat, or None if there was none.
        content: The answer alone.
        drafted, accepted: How many tokens were guessed in advance, and how many of them rightly.
            They depend on the machine's timing; the output does not.
        tool_calls: The calls in OpenAI's shape, in which an assistant's message takes them back.
        prompt_tokens: How many tokens the prompt has.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason | Literal["tool_calls"]
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)
    reasoning: str | None = field(default=None, repr=False)
    content: str = field(default="", repr=False)
    drafted: int = field(default=0, repr=False, compare=False)
    accepted: int = field(default=0, repr=False, compare=False)
    # Their ids are random.
    tool_calls: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)
    prompt_tokens: int = field(default=0, repr=False)


class AsyncStream(AsyncIterator[str]):
    """An output's text in pieces. Dropping or closing it stops the work.

    Attributes:
        completion: The whole output, once the last piece has been read.
    """

    def __init__(self, pieces: AsyncGenerator[str | Completion, None]) -> None:
        self.completion: Completion | None = None
        self._pieces = pieces

    async def __anext__(self) -> str:
        while isinstance(piece := await anext(self._pieces), Completion):
            self.completion = piece
        return piece

    async def aclose(self) -> None:
        await self._pieces.aclose()


def completion_of(choice: Choice, first: Choice) -> Completion:
    """Describes a choice that has ended. The `first` for its prompt has the prompt's scores."""
    request, output = choice.engine_request, choice.output
    tokens, scored = output.tokens, request.draw.logprobs is not None
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    prompt = None if first.engine_request.prompt_logprobs is None else first.prompt_tokens()
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in output.calls
    ]
    assert output.end is not None
    return Completion(
        text=output.text,
        token_ids=[token.id for token in tokens],
        logprobs=logprobs if scored else None,
        finish_reason="tool_calls" if calls and output.end.reason == "stop" else output.end.reason,
        top_logprobs=[dict(token.top) for token in tokens] if scored else None,
        prompt_logprobs=None if prompt is None else [token.logprob for token in prompt],
        prompt_top_logprobs=None if prompt is None else [dict(token.top) for token in prompt],
        cached_tokens=choice.prefill.cached_tokens,
        reasoning=output.reasoning,
        content=output.content,
        drafted=choice.drafted,
        accepted=choice.accepted,
        tool_calls=calls,
        prompt_tokens=len(choice.prompt_ids),
    )

"""Log-probabilities in their three shapes: completions', chat's, and vLLM's for prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from halfbyte.api.bodies import JsonObject
from halfbyte.api.json_text import Encoded
from halfbyte.api.openai.bodies import CompletionBody
from halfbyte.api.protocol import floored
from halfbyte.frontend.events import Token
from halfbyte.frontend.generation import Choice
from halfbyte.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Logprobs:
    tokenizer: Tokenizer
    as_ids: bool  # name tokens "token_id:N"
    _names: dict[int, str] = field(default_factory=dict)

    def for_completion(
        self, tokens: Sequence[Token], offsets: Sequence[int], top: Iterator[object]
    ) -> JsonObject:
        """Names each token by the text that it adds, so that the names join to the whole text."""
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [floored(token.logprob) for token in tokens],
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def top_for_completion(self, tokens: Sequence[Token], count: int) -> Iterator[object]:
        return (self._top_by_name(token, count) for token in tokens)

    def for_chat(self, tokens: Sequence[Token]) -> JsonObject:
        content = (
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in token.top]}
            for token in tokens
        )
        return {"content": content}

    def for_prompt(self, tokens: Sequence[Token], count: int) -> Iterator[object]:
        return chain([None], (self._top_by_id(token, count) for token in tokens[1:]))

    def _top_by_name(self, token: Token, count: int) -> JsonObject | None:
        if token.logprob is None:
            return None
        top: JsonObject = {}
        for each, logprob in (*token.top[:count], (token.id, token.logprob)):
            name = self._label(token) if each == token.id else self._name(each)
            # Of two tokens with one name the likelier stays: clients take the maximum as greedy.
            top.setdefault(name, floored(logprob))
        return top

    def _top_by_id(self, token: Token, count: int) -> JsonObject:
        ranked = [(*pair, rank) for rank, pair in enumerate(token.top[:count], start=1)]
        return {
            str(each): {
                "logprob": floored(logprob),
                "rank": rank,
                "decoded_token": self._name(each),
            }
            for each, logprob, rank in ((token.id, token.logprob, token.rank), *ranked)
        }

    def _entry(self, token: int, logprob: float | None) -> JsonObject:
        data = list(self.tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": floored(logprob), "bytes": data}

    def _label(self, token: Token) -> str:
        return self._name(token.id) if self.as_ids else token.text

    def _name(self, token: int) -> str:
        return self._names.get(token) or self._names.setdefault(token, self._spell(token))

    def _spell(self, token: int) -> str:
        if self.as_ids:
            return f"token_id:{token}"
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


@dataclass
class ScoredPrompt:
    """What a completion repeats of one prompt in each of its choices, worked out only once."""

    first: Choice  # the one that has the scores
    logprobs: Logprobs
    body: CompletionBody

    @cached_property
    def tokens(self) -> list[Token]:
        return self.first.prompt_tokens()

    @cached_property
    def top_logprobs(self) -> list[Encoded]:
        top = self.logprobs.top_for_completion(self.tokens, self.body.logprobs or 0)
        return list(map(Encoded.of, top))

    @cached_property
    def prompt_logprobs(self) -> Encoded:
        return Encoded.of(self.logprobs.for_prompt(self.tokens, self.body.prompt_logprobs or 0))

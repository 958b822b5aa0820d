"""Log-probabilities in their three shapes: completions', chat's, and vLLM's for prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.api.bodies import JsonObject
from halfbyte.api.protocol import floored
from halfbyte.frontend.events import Token
from halfbyte.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Logprobs:
    tokenizer: Tokenizer
    as_ids: bool  # name tokens "token_id:N"

    def for_completion(
        self, tokens: Sequence[Token], offsets: Sequence[int], count: int
    ) -> JsonObject:
        """Names each token by the text that it adds, so that the names join to the whole text."""
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [floored(token.logprob) for token in tokens],
            "top_logprobs": [self._top_by_name(token, count) for token in tokens],
            "text_offset": offsets,
        }

    def for_chat(self, tokens: Sequence[Token]) -> JsonObject:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in token.top]}
            for token in tokens
        ]
        return {"content": content}

    def for_prompt(self, tokens: Sequence[Token], count: int) -> list[JsonObject | None]:
        return [None, *(self._top_by_id(token, count) for token in tokens[1:])]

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
        if self.as_ids:
            return f"token_id:{token}"
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

"""What callers of the request path give it and get from it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["length", "stop"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the HTTP protocols can ask for beyond `Sampling`."""

    truncate: int | None = None  # keep only the prompt's last tokens
    keep_stop_text: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    processed_logprobs: bool = False  # after penalties and filters, as TGI reports them
    share_penalty: float = 0.0  # TGI's frequency penalty: times count / length, prompt included
    fallback_temperature: float = 1.0  # when neither the request nor the checkpoint gives one


class Token(NamedTuple):
    """A token of the prompt or the output. The scores are None unless they were asked for."""

    id: int
    text: str  # what it adds to the text: "" inside a character; a special token's spelling
    special: bool
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first


class Finish(NamedTuple):
    reason: FinishReason
    matched: str | int | None = None  # the caller's stop string or id; None for the model's own


class Delta(NamedTuple):
    """What one more token changed."""

    text: str  # safe to show: whole characters, and nothing that may become a stop string
    token: Token | None  # None only for `max_tokens` 0; the token that ends the output is here too
    finish: Finish | None = None

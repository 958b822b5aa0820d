"""From a text to the tokens that a model embeds, and from their pooled states to a unit vector."""

import math
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.backends.protocol import Floats
from halfbyte.errors import RequestError
from halfbyte.frontend.request import Prompt, Request
from halfbyte.text.chat.conversation import Conversation

if TYPE_CHECKING:
    from halfbyte.frontend.frontend import Frontend


def check_embedding(frontend: "Frontend", dimensions: object) -> None:
    """Refuses a model that cannot embed, and a number of dimensions that it lacks."""
    if problem := frontend.codec.embeddings.problem:
        raise RequestError(problem)
    most = embedding_width(frontend, math.inf)
    is_whole = isinstance(dimensions, int | np.integer) and not isinstance(dimensions, bool)
    if dimensions is not None and not (is_whole and dimensions in range(1, most + 1)):
        raise RequestError(
            f"dimensions must be from 1 to {most} for this model, not {dimensions!r}."
        )


def embedding_width(frontend: "Frontend", dimensions: float | None) -> int:
    config = frontend.codec.embeddings
    whole = len(config.pooling) * frontend.hidden_size
    return int(min(dimensions or config.dimensions or whole, whole))


def ids_to_embed(frontend: "Frontend", given: Prompt, request: Request) -> list[int]:
    """Tokenizes as sentence-transformers does. Cutting a text keeps its start and its end token."""
    config, closing = frontend.codec.embeddings, list[int]()
    if isinstance(given, str):
        prompt, given = (t.lower() if config.lower_case else t for t in (config.prompt, given))
        if config.as_chat:
            system = [{"role": "system", "content": prompt}] if prompt else []
            messages = [*system, {"role": "user", "content": given}]
            given = Conversation(messages, add_generation_prompt=config.opens_answer)
        else:
            given = prompt + given
            closing += frontend.tokenizer.closing_ids if request.add_special_tokens else ()
    ids = frontend.encode(
        given, add_special_tokens=request.add_special_tokens, any_length=bool(request.truncate)
    ).token_ids
    return ids[: request.truncate and max(request.truncate - len(closing), 0)] + closing


def unit_vector(pooled: Floats | None, width: int) -> Floats:
    """Returns the first `width` elements of a choice that has ended, scaled to length 1."""
    assert pooled is not None
    kept = pooled[:width].astype(np.float64)
    unit: Floats = (kept / (math.sqrt(np.square(kept).sum()) or 1)).astype(np.float32)
    return unit

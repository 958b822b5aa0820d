"""/v1/embeddings, with vLLM's additions to it."""

import base64
from typing import Annotated, Any, Literal

from pydantic import Field

from halfbyte.api.bodies import Body, JsonObject, List, check_limit, described
from halfbyte.api.openai.requests import check_model
from halfbyte.api.protocol import ServedModel, Translator
from halfbyte.errors import FieldError, HalfbyteError
from halfbyte.frontend.embeddings import embedding_width, unit_vector
from halfbyte.frontend.events import Output
from halfbyte.frontend.generation import Choice
from halfbyte.frontend.request import Request

# Other servers' fields that change the vectors, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "normalize": (True,),
    "use_activation": (True,),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "output_dtype": ("float",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
    "late_chunking": (False,),
    "stream": (False,),
    **dict.fromkeys(("messages", "input_type", "task", "prompt_name", "instruction"), ()),
}


class EmbeddingBody(Body):
    input: Annotated[
        str | List[int] | List[str] | List[List[int]],
        described("a string, a list of token ids, or a list of either"),
    ]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    output_dimension: int | None = None  # Mistral's and Voyage's name for that
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: str | None = None


class EmbeddingTranslator(Translator):
    """Gives a vector of length 1 for each text or list of token ids."""

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        for name, neutral in _NEUTRAL.items():
            if data.get(name) not in (None, *neutral):
                raise FieldError(name, "is not supported on this route; leave it out.")
        self.model, self._body = model, EmbeddingBody.parse(data)
        check_model(self._body.model, model)
        names = self._body.dimensions, self._body.output_dimension
        self._dimensions = next((count for count in names if count is not None), None)

    def request(self) -> Request:
        body, frontend, limits = self._body, self.model.frontend, self.model.limits
        given: Any = body.input
        if given == []:
            raise FieldError("input", "is an empty list; give at least one text.")
        inputs = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        check_limit("input", len(inputs), limits.max_prompts, "entries")
        if (truncate := body.truncate_prompt_tokens) == -1:
            truncate = min(frontend.max_model_len, limits.max_input_tokens or 2**31)
        return Request(
            inputs,
            embeds=True,
            dimensions=self._dimensions,
            add_special_tokens=body.add_special_tokens,
            truncate=truncate or None,
            cache_salt=body.cache_salt,
        )

    def reply(self) -> JsonObject:
        choices = self.generation.choices
        tokens = sum(len(choice.prompt_ids) for choice in choices)
        return {
            "object": "list",
            "data": map(self._item, choices),
            "model": self.model.names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _item(self, choice: Choice) -> JsonObject:
        vector = unit_vector(choice.pooled, embedding_width(self.model.frontend, self._dimensions))
        embedding = vector.tolist()
        if self._body.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return {"object": "embedding", "index": choice.output.choice, "embedding": embedding}

    def stream(self, output: Output) -> str:
        """Returns nothing, since embeddings are never streamed."""
        return ""

    def end_stream(self, error: HalfbyteError | None) -> str:
        return ""

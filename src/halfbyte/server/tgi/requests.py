"""The bodies of TGI's routes. Ranges are checked later: a stream reports them in an event."""

from typing import Literal

from pydantic import Field

from halfbyte.server.bodies import Body, JsonObject, List, Schema


class Grammar(Body):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Schema


class Parameters(Body):
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    best_of: int = 1
    grammar: Grammar | None = None

    max_new_tokens: int | None = None
    stop: List[str] = Field(default=[])
    truncate: int | None = None

    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0

    watermark: bool = False
    adapter_id: str | None = None

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p)
        filtered = any(value is not None for value in filters)
        return self.do_sample or filtered or self.temperature not in (None, 1)

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)  # TGI's, when there are none at all


class RootBody(GenerateBody):
    stream: bool = False


def grammar_fields(kind: str, value: JsonObject | str) -> JsonObject:
    """TGI's {type, value} as a field of `Sampling`."""
    if kind == "regex":
        return {"regex": value}
    if kind == "json_schema" and isinstance(value, dict):
        return {"json_schema": value.get("schema", value)}
    return {"json_schema": value}

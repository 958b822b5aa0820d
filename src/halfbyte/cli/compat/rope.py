"""The RoPE flags of vLLM, TGI and llama-server, which all become entries of `hf_overrides`."""

from typing import Any

from halfbyte.cli.flags import Flag, Row, Values
from halfbyte.errors import SettingError
from halfbyte.option_types import COUNT, ValueType, from_json, number


def _scaling(word: str) -> dict[str, Any]:
    """Reads vLLM's JSON object, or the bare kind that TGI and llama-server take."""
    if word.isalnum():
        return {"rope_type": "default" if word.lower() == "none" else word.lower()}
    return dict(from_json(word, dict))


_SCALING = ValueType("JSON", "a JSON object, linear, yarn or none", _scaling, takes_mapping=True)
_POSITIVE = number("above 0", lambda x: x > 0)
_PARTS = ("factor", "original_max_position_embeddings")

FLAGS: tuple[Row, ...] = (
    Flag("--rope-scaling ROPE_SCALING", "rope_scaling", _SCALING),
    Flag("--rope-factor ROPE_FACTOR --rope-scale", "factor", _POSITIVE),
    Flag("--yarn-orig-ctx", "original_max_position_embeddings", COUNT),
    Flag("--rope-theta --rope-freq-base", "rope_theta", _POSITIVE),
)


def translate(values: Values) -> None:
    """Adds what these flags say to `hf_overrides`, whose entries the planner checks."""
    entries = values.of(["rope_theta"])
    if scaling := values.get("rope_scaling"):
        entries["rope_scaling"] = scaling | values.of(_PARTS)
    elif parts := values.of(_PARTS):  # TGI and llama-server both assume this kind
        entries["rope_scaling"] = {"rope_type": "linear", **parts}
    overrides = values.get("hf_overrides", {})
    if entries and (both := overrides.keys() & {*entries, "rope_parameters"}):
        raise SettingError(
            f"{values.spelling('hf_overrides')} sets {min(both)}, and a RoPE flag is given too; "
            "keep one of the two."
        )
    if entries:
        values["hf_overrides"] = overrides | entries

"""The families that halfbyte runs, and the choice among them."""

from halfbyte.checkpoint.configs import hugging_face
from halfbyte.checkpoint.configs.description import (
    Description,
    UnknownArchitectureError,
    check_heads,
)
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.files import Files
from halfbyte.models.family import Family
from halfbyte.models.gemma3 import Gemma3
from halfbyte.models.gemma4 import Gemma4
from halfbyte.models.gpt_oss import GptOss
from halfbyte.models.granite import Granite
from halfbyte.models.llama import Llama
from halfbyte.models.mistral4 import Mistral4
from halfbyte.models.mixtral import Mixtral
from halfbyte.models.phi3 import Phi3
from halfbyte.models.qwen3_5 import Qwen35
from halfbyte.models.qwen_moe import QwenMoe

FAMILIES: list[type[Family]] = [
    Llama,
    Mixtral,
    Mistral4,
    QwenMoe,
    Qwen35,
    Granite,
    Phi3,
    Gemma3,
    Gemma4,
    GptOss,
]


def describe_hugging_face(files: Files, overrides: Overrides, notes: list[str]) -> Description:
    """Reads config.json, whose model types and classes must be those of some family."""
    types: dict[str, bool] = {}
    wrappers: dict[str, hugging_face.Wrapper] = {}
    for family in FAMILIES:
        own = family.architectures.get(Layout.HUGGING_FACE, ())
        types |= dict.fromkeys(own, family.tied_by_default)
        wrappers |= family.tower.wrappers if family.tower else {}
    return hugging_face.describe(files, overrides, types, wrappers, notes)


def read_config(description: Description, notes: list[str]) -> Family:
    """Has the first family that accepts the checkpoint read its config."""
    family = next((family for family in FAMILIES if family.accepts(description)), None)
    if family is None:
        name, experts = description.architecture, description.experts
        name += f" with {experts} experts" if experts else ""
        raise UnknownArchitectureError.of(description.where, name)
    config = family.read(description, notes)
    check_heads(config, description.where)
    return config


def titles() -> str:
    """Lists the families' models for people, as the README does."""
    *most, last = (title for family in FAMILIES for title in family.titles)
    return f"{', '.join(most)} and {last}"

"""From the `draft` option to the engine's drafters."""

from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.drafts.draft_model import DraftModel
from halfbyte.engine.drafts.drafter import Drafter
from halfbyte.engine.drafts.forced import Forced
from halfbyte.engine.drafts.lookup import Lookup
from halfbyte.engine.drafts.speculator import Speculator
from halfbyte.errors import SettingError
from halfbyte.options import Settings
from halfbyte.runtime.draft_model import DraftPlan, plan_draft
from halfbyte.runtime.protocol import Model
from halfbyte.text.codec import load_codec

# As many tokens take about as long to multiply as the weights take to read.
_FREE_TOKENS_ON_CPU, _FREE_TOKENS_ON_GPU = 8, 64
_COMPARED_TOKENS = 512
_LEAST_SHARED = 0.9  # relatives differ in their special tokens


def open_draft(settings: Settings, plan: LoadPlan, *, download: bool = True) -> DraftPlan | None:
    """Plans the draft model, if there is one, and refuses it if its ids mean other tokens."""
    if (draft := plan_draft(settings, download=download)) is None:
        return None
    own, other = (load_codec(one, settings.chat_template).tokenizer for one in (plan, draft.plan))
    ids = range(0, own.size, max(own.size // _COMPARED_TOKENS, 1))
    if sum(own.token_bytes(i) == other.token_bytes(i) for i in ids) < _LEAST_SHARED * len(ids):
        raise SettingError(
            f"{settings.draft} cannot draft for {settings.model}, since their tokenizers differ; "
            "choose a smaller model of the same family, or use --draft auto."
        )
    return draft


def make_speculator(settings: Settings, model: Model, draft: Model | None) -> Speculator | None:
    if settings.draft == "off" or (settings.draft == "auto" and not model.same_bits):
        return None
    drafters: list[Drafter] = []
    if draft is not None:
        drafters.append(DraftModel(draft, draft.memory.blocks // 2 * settings.prefix_caching))
    drafters += Lookup(keeps_history=settings.prefix_caching), Forced()
    free_tokens = _FREE_TOKENS_ON_GPU if model.overlaps else _FREE_TOKENS_ON_CPU
    return Speculator(drafters, StepCosts(free_tokens))

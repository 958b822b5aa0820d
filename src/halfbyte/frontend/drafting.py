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
from halfbyte.runtime.draft_model import DraftPlan, naming_the_draft, plan_draft
from halfbyte.runtime.protocol import Model
from halfbyte.text.files import TokenizerConfig
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tokenizers.loading import load_tokenizer

# As many tokens take about as long to multiply as the weights take to read.
_FREE_TOKENS_ON_CPU, _FREE_TOKENS_ON_GPU = 8, 64
_COMPARED_TOKENS = 512
_LEAST_SHARED = 0.9  # relatives differ in their special tokens


def open_draft(settings: Settings, plan: LoadPlan, *, download: bool) -> DraftPlan | None:
    """Plans the draft model, if there is one, and refuses it wherever loading would."""
    if draft := plan_draft(settings, plan, download=download):
        check_tokenizer(draft, _tokenizer_of(plan))
    return draft


def check_tokenizer(draft: DraftPlan, own: Tokenizer) -> None:
    """Refuses a draft model whose ids mean other tokens than the main model's do."""
    settings = draft.settings
    with naming_the_draft():
        other = _tokenizer_of(draft.plan)
    ids = range(0, own.size, max(own.size // _COMPARED_TOKENS, 1))
    if sum(own.token_bytes(i) == other.token_bytes(i) for i in ids) < _LEAST_SHARED * len(ids):
        raise SettingError(
            f"{settings.draft} cannot draft for {settings.model}, since their tokenizers differ; "
            "choose a smaller model of the same family, or use --draft auto."
        )


def make_speculator(settings: Settings, model: Model, draft: Model | None) -> Speculator | None:
    """Returns None if there are to be no drafts."""
    if settings.draft == "off" or (settings.draft == "auto" and not model.same_bits):
        return None
    drafters: list[Drafter] = []
    if draft is not None:
        drafters.append(DraftModel(draft, draft.memory.blocks // 2 * settings.prefix_caching))
    drafters += Lookup(keeps_history=settings.prefix_caching), Forced()
    free_tokens = _FREE_TOKENS_ON_GPU if model.overlaps else _FREE_TOKENS_ON_CPU
    return Speculator(drafters, StepCosts(free_tokens))


def _tokenizer_of(plan: LoadPlan) -> Tokenizer:
    return load_tokenizer(plan.tokenizer, TokenizerConfig.read(plan.tokenizer.files))

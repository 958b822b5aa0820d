"""Plans a checkpoint's MTP head, which only drafts, and so is never a reason to refuse it."""

from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.names import NameMap
from halfbyte.checkpoint.plan import MtpPlan, TensorPlan
from halfbyte.checkpoint.weights import plan_weights
from halfbyte.errors import CheckpointError, SettingError
from halfbyte.models.family import Family
from halfbyte.options import Settings


def plan_mtp(
    settings: Settings, config: Family, description: Description, layout: Layout, notes: list[str]
) -> MtpPlan | None:
    """Returns the head if `settings.draft` may use it. With `mtp`, its lack is an error."""
    if settings.draft not in ("auto", "mtp"):
        return None
    if (head := config.mtp_head(description)) is None:
        if settings.draft == "mtp":
            raise SettingError(f"{settings.model} has no MTP head to draft with; use --draft auto.")
        return None
    declared = head.declaration
    names = NameMap(declared, layout)
    try:
        weights = plan_weights(names.sort(head.tensors), names, description, [])
    except CheckpointError as error:
        if settings.draft == "mtp":
            raise
        notes.append(f"The MTP head is not used for drafts. {error}")
        return None
    outer, layer = weights.gather(declared.outer, None), weights.layers(declared)[-1]
    whole = TensorPlan([*outer.specs, *layer.specs], {**outer.by_role, **layer.by_role})
    return MtpPlan(head.attention, whole)

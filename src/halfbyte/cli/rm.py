"""`halfbyte rm`: deletes downloaded models."""

from collections.abc import Sequence

from halfbyte.cli.command import Parser
from halfbyte.option_types import trimmed


def rm(arguments: Sequence[str]) -> int:
    parser = Parser(
        "halfbyte rm",
        description="Deletes models from huggingface_hub's cache, which other programs share.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="owner/repo for all its files, or owner/repo:Q4_K_M for that GGUF model alone",
    )
    parser.add_argument(
        "--revision", type=trimmed, metavar="NAME", help="only this branch, tag or commit"
    )
    given = parser.parse_intermixed_args(arguments)
    from halfbyte.checkpoint.hub_cache import plan_removal, remove
    from halfbyte.runtime.memory import format_bytes

    # Every name is checked before anything is deleted.
    for removal in [plan_removal(name, given.revision) for name in given.models]:
        freed = 0
        for path, size in remove(removal):
            print(f"Deleted {path}")
            freed += size
        print(f"Removed {removal.name} ({format_bytes(freed)}).")
    return 0

"""`halfbyte list`: the models that have been downloaded."""

import sys
import time
from collections.abc import Sequence

from halfbyte.cli.command import Parser


def list(arguments: Sequence[str]) -> int:
    description = "Lists the models in huggingface_hub's cache, by the names that commands take."
    Parser("halfbyte list", description=description).parse_args(arguments)
    from halfbyte.checkpoint.hub_cache import cached_models, damaged_repositories
    from halfbyte.runtime.memory import format_bytes

    rows = [
        (
            model.name,
            format_bytes(model.size),
            time.strftime("%Y-%m-%d", time.localtime(model.modified)) if model.files else "",
            "" if model.is_whole else "incomplete",
        )
        for model in cached_models()
    ]
    rows += [(repo, "", "", "damaged") for repo in damaged_repositories()]
    if not rows:
        print("No model has been downloaded; `halfbyte pull MODEL` gets one.", file=sys.stderr)
        return 0
    width = max(len(row[0]) for row in rows)
    for name, size, day, state in [("NAME", "SIZE", "DOWNLOADED", ""), *rows]:
        print(f"{name:{width}}  {size:>10}  {day:10}  {state}".rstrip())
    return 0

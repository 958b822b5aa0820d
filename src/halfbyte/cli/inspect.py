"""`halfbyte inspect`: will this model run here, and if not, why?"""

import json
from collections.abc import Sequence

from halfbyte import options
from halfbyte.cli.command import Command

COMMAND = Command(
    synopsis="halfbyte inspect MODEL",
    description="""Says whether a model will run here, or why not. It fetches and loads no weights.

  halfbyte inspect TheBloke/Mistral-7B-Instruct-v0.2-GPTQ --max-model-len 8K""",
    sections={"Report": options.INSPECT, "Model and engine": options.ENGINE},
)


def inspect(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    from halfbyte.inspection.report import build_report

    report = build_report(options.Settings(**values.of(options.ENGINE)))
    if values.get("json"):
        print(json.dumps(report.as_json(), indent=2))
    else:
        from halfbyte.inspection.view import show

        show(report)
    return 0 if report.loads else 1

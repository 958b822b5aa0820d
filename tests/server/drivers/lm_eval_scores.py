"""Run in an environment that has lm-eval: scores two small tasks on both back ends, into JSON."""

import json
import sys
from pathlib import Path

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

url, model, output = sys.argv[1:]
# Model-labelled.
ROWS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"]),
    ("Water freezes at zero degrees", ["Celsius", "north", "of freedom"]),
    ("The largest planet in the solar system is", ["Jupiter", "Mars", "the Moon"]),
    ("Seventeen times three is", ["fifty-one", "twenty", "a hundred"]),
    ("In Japanese, Tokyo is written", ["東京", "🙂", "Москва"]),
    ("The opposite of hot is", ["cold", "warm", "blue"]),
    ("A spider has", ["eight legs", "six legs", "wings"]),
    ("The chemical symbol for tin is", ["Sn", "Ti", "T"]),
]


def task(name, metric, **fields):
    rows = [{"start": start, "endings": endings} for start, endings in ROWS]
    return {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "doc_to_text": "{{start}}",
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        **fields,
    }


def evaluate(backend, **arguments):
    tasks = [
        task(
            "choose", "acc", output_type="multiple_choice", doc_to_choice="endings", doc_to_target=0
        ),
        task(
            "write",
            "exact_match",
            output_type="generate_until",
            doc_to_target=" {{endings[0]}}",
            generation_kwargs={"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        ),
    ]
    run = lm_eval.simple_evaluate(
        backend, arguments, tasks, task_manager=TaskManager(include_defaults=False)
    )
    answers = {
        name: [answer for sample in samples for answer in sample["filtered_resps"]]
        for name, samples in run["samples"].items()
    }
    scores = run["results"]["choose"]["acc,none"], run["results"]["write"]["exact_match,none"]
    return answers | {"scores": scores}


results = {
    "served": evaluate(
        "local-completions", model=model, base_url=f"{url}/v1/completions", batch_size=4
    ),
    "transformers": evaluate("hf", pretrained=model, dtype="float32", device="cpu"),
}
Path(output).write_text(json.dumps(results))

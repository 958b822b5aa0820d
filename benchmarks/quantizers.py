"""What `halfbyte quantize` loses, against llm-compressor's GPTQ on the same calibration tokens.

    python -m benchmarks.quantizers --peer-python ENVIRONMENT/bin/python

That environment needs `pip install llmcompressor`. Both write symmetric 4-bit weights in groups of
one size. They calibrate on the start of the reference that comes with Python, and are scored on a
page of a novel and on the Apache licence.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from halfbyte.compression.perplexity import measure
from halfbyte.compression.quantize import quantize
from halfbyte.compression.samples import read_corpus, tokenize
from halfbyte.frontend.startup import open_frontend
from halfbyte.options import Quantizing, Settings
from halfbyte.runtime.planner import plan_model
from tests.support.corpus import REPOSITORY

TEXTS = [REPOSITORY / "tests" / "data" / "prose.txt", REPOSITORY / "LICENSE"]
WINDOW = 512
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "HF_DATASETS_OFFLINE": "1"}


def write_all(options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    settings, text = Settings(options.model, max_model_len=WINDOW), folder / "calibration.txt"
    text.write_text("\n".join(topics[name] for name in sorted(topics))[: options.characters])
    frontend = open_frontend(settings, plan_model(settings))
    samples = tokenize(read_corpus(str(text)), frontend, WINDOW, WINDOW)
    (ids := folder / "ids.json").write_text(json.dumps([sample.token_ids for sample in samples]))

    size, peer = options.group_size, Path(__file__).with_name("llm_compressor_peer.py")
    command = [options.peer_python, peer, options.model, ids, str(size), folder / "peer"]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | QUIET)
    quantize(settings, Quantizing(group_size=size), folder / "plain")
    quantize(settings, Quantizing(str(text), group_size=size), folder / "calibrated")
    return {
        "`quantize`": folder / "plain",
        "llm-compressor's GPTQ": folder / "peer",
        "`quantize --calibration`": folder / "calibrated",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--characters", type=int, default=32_000, help="of calibration text")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        written = write_all(options, Path(folder))
        print("| Quantizer | Text | Mean KL | 99th percentile | Same top token |")
        print("| --- " * 5 + "|")
        for name, model in written.items():
            for text in TEXTS:
                found = measure(Settings(str(model), precision="exact"), str(text), options.model)
                figures = f"{found.mean_kl:.3f} | {found.p99_kl:.2f} | {found.same_top_token:.1%}"
                print(f"| {name} | {text.name} | {figures} |")


if __name__ == "__main__":
    main()

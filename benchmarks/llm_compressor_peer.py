"""Runs llm-compressor's GPTQ for `benchmarks.quantizers`, in an environment that has it.

python llm_compressor_peer.py MODEL TOKEN_IDS.json GROUP_SIZE OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name: str, ids_file: str, group_size: str, output: str) -> None:
    samples = json.loads(Path(ids_file).read_text())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": int(group_size)}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    masks = [[1] * len(ids) for ids in samples]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": masks}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(samples),
        max_seq_length=max(map(len, samples)),
    )
    model.save_pretrained(output, save_compressed=True)
    AutoTokenizer.from_pretrained(name).save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

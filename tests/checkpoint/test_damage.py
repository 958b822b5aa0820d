"""Damage that leaves a header readable must still end in a plan or a refusal."""

import random

import pytest

from halfbyte.errors import CheckpointError
from halfbyte.runtime.planner import plan_checkpoint
from tests.support.matrix import exhaustive


@pytest.mark.parametrize(
    ("name", "pattern", "first", "last"),
    [
        ("gguf-q4-k-m", "*.gguf", b"general.architecture", b"tokenizer.ggml.model"),
        exhaustive("gguf-q4-k-m", "*.gguf", b"output.weight", b"blk.1.ffn_up.weight"),
        ("gptq-4bit-g32-act-order", "*.safetensors", b"{", b"layers.1.self_attn.v_proj.scales"),
        exhaustive("bnb-nf4-lora", "*.safetensors", b"{", b"layers.1.self_attn.v_proj.weight"),
        ("onmt-awq-gemm", "*.pt", b"model_task", b"num_experts_per_tok"),
    ],
)
def test_a_flipped_bit_never_crashes_the_plan(copy_case, name, pattern, first, last):
    case = copy_case(name)
    [path] = case.folder.glob(pattern)
    whole, rng, refusals = path.read_bytes(), random.Random(0), 0
    start, stop = sorted((whole.index(first), whole.index(last)))
    with path.open("r+b", buffering=0) as file:
        for _ in range(100):
            offset = rng.randrange(start, stop)
            file.seek(offset)
            file.write(bytes([whole[offset] ^ 1 << rng.randrange(8)]))
            try:
                plan_checkpoint(case.path)
            except CheckpointError:
                refusals += 1
            file.seek(offset)
            file.write(whole[offset : offset + 1])
    assert refusals > 0

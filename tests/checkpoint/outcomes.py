"""The two right outcomes for an odd checkpoint, and the edits that make one."""

import json
import re
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from halfbyte.checkpoint.plan import Matrix
from halfbyte.errors import CheckpointError
from halfbyte.runtime.planner import plan_checkpoint
from tests.support.corpus import BUNDLED

LFS_POINTER = (
    f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5a' * 32}\nsize 269060552\n"
)


def contents(plan):
    """Every number that the model computes with, by place. A bias of zeros is no bias."""
    planned = {"embedding": plan.embedding, "head": plan.head, **plan.outer.by_role}
    for index, layer in enumerate(plan.layers):
        planned |= {f"{index}.{role}": tensor for role, tensor in layer.by_role.items()}
    values = {}
    for place, item in planned.items():
        if isinstance(item, Matrix):
            values[place] = item.load().dequantize()
            if item.bias and item.bias.load().any():
                values[f"{place}.bias"] = item.bias.load()
            if lora := item.lora:
                product = lora.b.load().dequantize() @ lora.a.load().dequantize()
                values[f"{place}.lora"] = lora.scale * product
        else:
            values[place] = item.load()
    return values


@lru_cache(4)
def _corpus_contents(path):
    return contents(plan_checkpoint(path))


def assert_same_weights(plan, clean):
    is_shared = not clean.adapter and Path(clean.name).is_relative_to(BUNDLED)
    found, expected = contents(plan), _corpus_contents(clean.name) if is_shared else contents(clean)
    assert found.keys() == expected.keys()
    for place, values in expected.items():
        assert np.array_equal(found[place], values), place


def assert_same(model, clean, *, note=None, **options):
    """`model` computes what `clean` does, with one new note that holds `note`, or with none."""
    plan = plan_checkpoint(model, **options)
    clean = clean if hasattr(clean, "layers") else plan_checkpoint(clean)
    assert plan.config == clean.config
    assert_same_weights(plan, clean)
    new_notes = [line for line in plan.notes if line not in clean.notes]
    assert [note in line for line in new_notes] == ([True] if note else []), new_notes
    return plan


def assert_refused(model, *words, **options):
    with pytest.raises(CheckpointError) as refusal:
        plan_checkpoint(model, **options)
    message = str(refusal.value)
    assert "\n" not in message
    # A test's own name is part of its temporary path, and must not supply the words.
    without_test_name = re.sub(r"/test_\w+", "", message)
    for word in words:
        assert str(word) in without_test_name, message
    return without_test_name


@contextmanager
def edit_json(path):
    values = json.loads(path.read_text()) if path.exists() else {}
    yield values
    path.write_text(json.dumps(values))


@contextmanager
def edit_tensors(folder, name="model.safetensors"):
    tensors = load_file(folder / name)
    yield tensors
    save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / name)


def rename_tensors(folder, rename):
    with edit_tensors(folder) as tensors:
        renamed = {rename(name): values for name, values in tensors.items()}
        tensors.clear()
        tensors.update(renamed)


def shard(folder, count):
    """Splits model.safetensors as transformers does. Returns the shards' names."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    weight_map = {key: names[i % count] for i, key in enumerate(sorted(tensors))}
    for name in names:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return names


@cache
def read_bundled_gguf(path):
    """llama.cpp's reader is slow, and the bundled files never change."""
    return gguf.GGUFReader(path)


def rewrite_gguf(source, target, metadata=None, rename=str, **writer_options):
    """Copies a GGUF file through llama.cpp's own writer; `metadata` adds or replaces keys."""
    read = read_bundled_gguf if Path(source).is_relative_to(BUNDLED) else gguf.GGUFReader
    reader, metadata = read(source), dict(metadata or {})
    writer = gguf.GGUFWriter(
        target, metadata.pop("general.architecture", "llama"), **writer_options
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in metadata:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target

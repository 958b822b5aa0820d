"""safetensors, and what any file can turn out to be."""

import json
import os

import numpy as np
import psutil
import pytest
import safetensors.numpy

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.errors import CheckpointError
from tests.containers.files import ARRAYS, Bytes, opened, safetensors_bytes


def test_safetensors_reads_what_its_library_wrote():
    container = open_container(Bytes(safetensors_bytes()))
    assert (container.kind, container.metadata) == ("safetensors", {"format": "pt"})
    assert container.tensors.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(container.tensors[name].read(), array, strict=True)
        np.testing.assert_array_equal(container.tensors[name].first_row(), array[0])


def test_scalars_and_empty_tensors():
    arrays = {"scalar": np.array(3, np.uint8), "empty": np.zeros((0, 4), np.float32)}
    tensors = open_container(Bytes(safetensors.numpy.save(arrays))).tensors
    assert (tensors["scalar"].read(), tensors["empty"].read().shape) == (3, (0, 4))


@pytest.mark.skipif(not psutil.LINUX, reason="needs the list of mappings")
def test_a_tensor_is_mapped_only_while_its_array_lives(tmp_path):
    path = tmp_path / "model.safetensors"
    arrays = {name: np.full(1 << 20, index, np.uint8) for index, name in enumerate("abc")}
    safetensors.numpy.save_file(arrays, path)

    def mapped_bytes():
        return sum(m.size for m in psutil.Process().memory_maps() if m.path == str(path))

    view = opened(path).tensors["b"].read()[5:]
    assert (view == 1).all()
    assert 1 << 20 <= mapped_bytes() < 1.2 * (1 << 20)
    del view
    assert mapped_bytes() == 0


def test_a_file_that_shrinks_after_it_was_opened_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(safetensors_bytes())
    tensor = opened(path).tensors["norm"]
    os.truncate(path, 20)
    with pytest.raises(CheckpointError, match="became shorter"):
        tensor.read()


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path, message in [(tmp_path / "x", "No such file"), (tmp_path, "not a regular file")]:
        with pytest.raises(CheckpointError, match=message):
            opened(path)


@pytest.mark.parametrize("change", [-7, 7])
def test_the_wrong_length_is_refused_with_both_sizes(change):
    data = safetensors_bytes()
    changed = (data + bytes(7))[: len(data) + change]
    with pytest.raises(CheckpointError, match=f"have {len(data)} bytes but has {len(changed)}"):
        open_container(Bytes(changed))


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (f'{{"a": {entry()}, "a": {entry()}}}', "repeated"),
        (f'{{"a": {entry()}, "b": {entry()}}}', "starts at byte"),
        (f'{{"a": {entry(shape=[5])}}}', "has 4 bytes"),
        (f'{{"a": {entry(shape=[-2, -2])}}}', "does not describe"),
        (f'{{"a": {entry(shape=[0, 2**40, 2**40], offsets=[0, 0])}}}', "does not describe"),
        (f'{{"a": {entry(dtype="F4")}}}', "a has type F4"),
        ('{"a": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_header_that_cannot_be_true_is_refused(header, message):
    with pytest.raises(CheckpointError, match=message):
        open_container(Bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4)))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "x.safetensors",
            b"version https://git-lfs.github.com/spec/v1\n",
            "LFS pointer.*git lfs pull",
        ),
        ("x.gguf", b"\n<!DOCTYPE html><html>", "HTML page"),
        ("x.gguf", b"tjgg\x03\0\0\0", r"old GGML format \(ggjt\)"),
        ("x.gguf", b"fmgg\x01\0\0\0", r"old GGML format \(ggmf\)"),
        ("x.gguf", b"", "is empty"),
        ("x.gguf", bytes(1000), "zeros"),
        ("x.gguf", b"Entry not found", "Entry not found"),
        ("x.gguf.part1of2", b"GGUF\x03", r"joined.*cat x.gguf.part\* > x.gguf"),
        ("x.gguf.part2of2", b"\x12\x34", "joined"),
        ("x.gguf-split-a", b"GGUF\x03", r"cat x.gguf-split-\* > x.gguf"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_file_that_holds_something_else_is_told_for_what_it_is(name, data, message):
    with pytest.raises(CheckpointError, match=f"^{name} .*{message}"):
        open_container(Bytes(data, name))

import io
import os
import zipfile
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.errors import CheckpointError
from tests.containers.files import Bytes


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def save(torch):
    def save(value, **options):
        buffer = io.BytesIO()
        torch.save(value, buffer, **options)
        return Bytes(buffer.getvalue())

    return save


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_shared_storages_in_every_type(torch, save, protocol):
    base = torch.arange(48.0).reshape(6, 8)
    types = [
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.int8,
        torch.int64,
        torch.bool,
    ]
    state = OrderedDict(
        whole=base,
        tied=base,
        rows=base[2:4],
        columns=base[:, 1:6:2],
        transposed=base.T,
        scalar=base[1, 1],
        empty=base[:0],
        parameter=torch.nn.Parameter(base + 1),
        **{str(dtype): base.to(dtype)[1:] for dtype in types},
    )
    tensors = open_container(save(state, pickle_protocol=protocol)).tensors
    assert tensors.keys() == state.keys()
    for name, tensor in state.items():
        expected = tensor.detach().float().numpy()
        np.testing.assert_array_equal(
            tensors[name].read().astype(np.float32), expected, strict=True
        )
    np.testing.assert_array_equal(tensors["columns"].first_row(), [1, 3, 5])


@pytest.mark.parametrize("protocol", [2, 4])
def test_nested_state_and_options(torch, save, protocol):
    vocabulary = [f"piece{number}" for number in range(3000)]
    saved = {
        "model": torch.nn.Sequential(torch.nn.Linear(2, 3)).state_dict(),
        "generator": {"bias": torch.zeros(3)},
        "opt": Namespace(heads=4, transforms={"a", "b"}, eps=1e-5, data={"x": (None, True)}),
        "vocab": {"src": vocabulary, "tgt": vocabulary},
    }
    container = open_container(save(saved, pickle_protocol=protocol))
    assert list(container.tensors) == ["model.0.weight", "model.0.bias", "generator.bias"]
    assert container.metadata["opt"] == vars(saved["opt"])
    assert container.metadata["vocab"] == saved["vocab"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_is_named_and_not_run(save, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CheckpointError, match=r"needs \w+\.mkdir.*never runs code"):
        open_container(save({"x": MakesAFolder()}, pickle_protocol=protocol))
    assert not (tmp_path / "ran").exists()


def test_the_legacy_format_is_refused_by_name(torch, save):
    with pytest.raises(CheckpointError, match="legacy pickle format"):
        open_container(save({"x": torch.ones(2)}, _use_new_zipfile_serialization=False))


def test_a_view_larger_than_its_storage_is_refused(torch, save):
    with pytest.raises(CheckpointError, match="does not fit its storage"):
        open_container(save({"x": torch.ones(1).expand(1 << 20, 1 << 20)}))


def test_a_lone_tensor_is_refused(torch, save):
    with pytest.raises(CheckpointError, match="no state dict"):
        open_container(save(torch.ones(2)))


@pytest.mark.parametrize(
    ("compression", "message"),
    [(zipfile.ZIP_STORED, "not one that `torch.save` wrote"), (zipfile.ZIP_DEFLATED, "compressed")],
)
def test_other_archives_are_refused(compression, message):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr("model/config.json", "{}")
    with pytest.raises(CheckpointError, match=message):
        open_container(Bytes(buffer.getvalue()))

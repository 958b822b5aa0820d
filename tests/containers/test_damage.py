"""A damaged header is refused, or describes only what is in the file; either costs little."""

import io
import pickle
import random
import tracemalloc
import zipfile
from contextlib import contextmanager

import pytest

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.errors import CheckpointError
from tests.containers.files import Bytes, safetensors_bytes, write_gguf
from tests.support.matrix import slow

HUGE = [2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1, 99_000_000]


def text(value):
    return b"X" + len(value).to_bytes(4, "little") + value.encode()


# {"w": a float32 tensor of [2, 3], "opt": Namespace(kinds={1})}, as torch.save spells it
STATE = (
    b"\x80\x02}q\x00(" + text("w") + b"ctorch._utils\n_rebuild_tensor_v2\nq\x01(("
    + text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + b"K\x06tQ"
    + b"K\x00K\x02K\x03\x86K\x03K\x01\x86\x89ccollections\nOrderedDict\n)RtR"
    + text("opt") + b"cargparse\nNamespace\n)\x81}" + text("kinds")
    + b"c__builtin__\nset\n]K\x01a\x85Rsbu."
)  # fmt: skip


def torch_zip(pickled):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("model/data.pkl"), pickled)
        archive.writestr(zipfile.ZipInfo("model/data/0"), bytes(24))
    return buffer.getvalue()


@pytest.fixture(params=["safetensors", "gguf", "zip", "pickle"])
def sample(request, tmp_path):
    """Bytes to damage, and what makes a file of them: a pickle needs a fresh checksum."""
    if request.param == "pickle":
        return STATE, torch_zip
    if request.param == "gguf":
        return write_gguf(tmp_path / "x.gguf").read_bytes()[:-12], bytes  # less its padding
    return safetensors_bytes() if request.param == "safetensors" else torch_zip(STATE), bytes


@contextmanager
def allocating_at_most(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def is_refused(data):
    try:
        for tensor in open_container(Bytes(data)).tensors.values():
            assert tensor.read().nbytes <= len(data)
    except CheckpointError:
        return True
    return False


def test_every_cut_is_refused(sample):
    data, wrap = sample
    assert not is_refused(wrap(data))
    assert all(is_refused(wrap(data[:length])) for length in range(len(data)))


@pytest.mark.filterwarnings("ignore:.*escape:DeprecationWarning")
@pytest.mark.parametrize("tries", [150, slow(600)])
def test_flipped_bits_and_huge_numbers(sample, tries):
    data, wrap = sample
    rng, refused = random.Random(0), 0
    with allocating_at_most(4 << 20):
        for _ in range(tries):
            damaged = bytearray(data)
            for _ in range(rng.choice([1, 1, 3])):
                at, number = rng.randrange(min(len(data), 600)), rng.choice(HUGE)
                patch = rng.choice(
                    [
                        bytes([damaged[at] ^ 1 << rng.randrange(8)]),
                        rng.randbytes(1),
                        number.to_bytes(8, "little"),
                        number.to_bytes(8, "little")[:4],
                        str(number).encode(),
                    ]
                )
                damaged[at : at + len(patch)] = patch
            refused += is_refused(wrap(bytes(damaged)))
    assert refused > tries / 3


def doubling(depth, pair):
    value = ()
    for _ in range(depth):
        value = pair(value)
    return pickle.dumps({"x": value}, 2)


BOMBS = {
    "shared lists": doubling(30, lambda value: [value, value]),
    "shared dicts": doubling(30, lambda value: {"a": value, "b": value}),
    "a key that takes for ever to hash": b"\x80\x02})q\x00" + b"h\x00\x86q\x00" * 60 + b"Ns.",
    "a cycle": b"\x80\x02}q\x00" + text("x") + b"h\x00s.",
    "deep nesting": b"\x80\x02}" + text("x") + b")" + b"\x85" * 20_000 + b"s.",
    "a huge memo": b"\x80\x02]r\xff\xff\xff\x7f.",
    "huge bytes": b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",
    "a huge bytearray": b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".",
    "a call for memory": b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
    "colliding keys": pickle.dumps({n * (2**61 - 1): 0 for n in range(100)}, 2),
    "one list copied often": b"\x80\x02c__builtin__\nset\nq\x00]("
    + b"K\x01" * 2000
    + b"e\x85q\x01"
    + b"h\x00h\x01R" * 2000
    + b".",
}


@pytest.mark.parametrize("bomb", BOMBS.values(), ids=BOMBS)
def test_pickle_bombs_are_refused(bomb):
    with allocating_at_most(4 << 20):
        assert is_refused(torch_zip(bomb))

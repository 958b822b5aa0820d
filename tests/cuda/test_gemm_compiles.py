"""The products' kernels, compiled for cards that need not be here, and read."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda import gemm, packing
from halfbyte.backends.cuda.gemm_tiles import LONG_BATCH, warm_up_counts
from tests.support.ahead_of_time import CAPABILITIES, SHARED_BYTES, compile_launches
from tests.support.cuda import typical_card
from tests.support.matrix import sampled
from tests.support.weights import KINDS

pytestmark = pytest.mark.slow

AWQ = "4 bits in groups of 128"
# Between them: one plane and two, each kind of level, the most factors, and the most bytes.
AT_EVERY_SIZE = (AWQ, "8 bits in groups of 16", "bfloat16")
WHEN_DECODING = ("nested 6 bits", "table", "float8 e4m3")
SPLIT, WHOLE = 4096, 512  # inputs that are summed in several parts, and in one


def launch(card, kind, inputs, counts):
    """Outputs only decide the number of parts, which is not compiled in, so few will do."""
    weight = KINDS[kind](np.random.default_rng(0), (16, inputs))
    packed = packing.load_linear([weight], None, replace(card, device=torch.device("cpu")))
    for tokens in counts:
        gemm.linear(torch.empty((tokens, inputs), dtype=card.dtype), packed, card)
        yield kind, card.dtype, inputs, tokens
    if kind not in WHEN_DECODING:
        gemm.embed(packed, torch.zeros(1, dtype=torch.int32))
        yield kind, card.dtype, inputs, 1


def every_tiling(capability):
    card, exact = typical_card(capability), typical_card(capability, "exact")
    for kind in AT_EVERY_SIZE:
        yield from launch(card, kind, SPLIT, warm_up_counts(4096))
    for kind in WHEN_DECODING:
        yield from launch(card, kind, SPLIT, [1, 60])
    yield from launch(card, AWQ, WHOLE, warm_up_counts(4096))
    yield from launch(card, "uneven act-order", WHOLE, [1])
    for kind in (AWQ, "float32"):
        yield from launch(exact, kind, SPLIT, [1])


def warm_up_and_then_requests(capability):
    card = typical_card(capability)
    weight = KINDS["uneven act-order"](np.random.default_rng(0), (16, SPLIT))
    packed = packing.load_linear([weight], None, replace(card, device=torch.device("cpu")))
    x, ids = torch.empty((1025, SPLIT), dtype=card.dtype), torch.zeros(1025, dtype=torch.int32)
    for tokens in warm_up_counts(1024):
        gemm.linear(x[:tokens], packed, card)
    gemm.embed(packed, ids[:1])
    yield "warm-up"
    for tokens in (2, 15, 16, 32, 48, 64, 128, 129, 256, 512, 1023):
        gemm.linear(x[1 : tokens + 1], packed, card)
        gemm.embed(packed, ids[1 : tokens + 1])
    yield "request"


@pytest.fixture(scope="module", params=sampled(CAPABILITIES, [90]), ids="sm_{}".format)
def kernels(request):
    return compile_launches(every_tiling, capabilities=[request.param])


@pytest.fixture
def products(kernels):
    """Those in 16 bits."""
    found = [k for k in kernels if k.name == "multiply" and k.label[1] == torch.bfloat16]
    assert len(found) > 25
    return found


def main_loop(kernel):
    """The instructions of the loop that multiplies, counted by name."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)([^;]*);", kernel.sass)
    products = [int(address, 16) for address, name, _ in code if "MMA." in name]
    for address, name, operands in code:
        if name.startswith("BRA") and int(address, 16) > products[-1]:
            start = int(operands.split()[-1], 16)
            if start <= products[0]:
                return Counter(n for a, n, _ in code if start <= int(a, 16) <= int(address, 16))
    raise AssertionError(f"{kernel} has no loop")


def test_kernels_fit_in_shared_memory(kernels):
    assert not [k for k in kernels if k.shared_bytes > SHARED_BYTES[k.capability]]


def test_decoding_spills_nothing(kernels):
    assert not [k for k in kernels if k.label[3] <= LONG_BATCH and k.spilled_bytes]


def test_16_bits_use_tensor_cores_and_float32_never_does(kernels):
    for kernel in kernels:
        if kernel.name == "multiply":
            assert kernel.uses_tensor_cores == (kernel.label[1] != torch.float32), kernel


def test_every_batch_size_sums_the_same_columns_with_the_same_instruction(products):
    ways = defaultdict(set)
    for kernel in products:
        ways[kernel.label[0]].add(
            frozenset(re.findall(r"(?:kWidth|versionMajor) = \d+", kernel.ir))
        )
    assert all(len(found) == 1 and all(found) for found in ways.values()), ways


def test_loads_run_ahead_and_weights_stay_in_registers(products):
    for kernel in products:
        if kernel.label[2:] == (SPLIT, 1):
            loop = main_loop(kernel)
            assert [name for name in loop if re.fullmatch(r"LDGSTS\..*\.128", name)], kernel
            assert not [name for name in loop if re.match(r"(LDG|STS|SHFL|I2FP?)\b", name)], kernel


def test_4_bits_take_few_instructions(products):
    """An H100 issues 5.3 in the time that its memory delivers one weight; a thread has 64."""
    (kernel,) = [k for k in products if k.label == (AWQ, torch.bfloat16, SPLIT, 1)]
    assert main_loop(kernel).total() / 64 < 5


def test_requests_compile_nothing_that_warm_up_has_not():
    keys = defaultdict(set)
    for kernel in compile_launches(warm_up_and_then_requests, capabilities=[90]):
        keys[kernel.label].add(kernel.key)
    assert keys["request"] == keys["warm-up"]

"""Every kernel, compiled for each supported card as start-up would compile it, and read.

`make check-cuda` runs this file, which pytest does not find by itself. TRITON lists the versions.
"""

import os
import re
import subprocess
from collections import defaultdict
from importlib.metadata import version

import pytest

from halfbyte.backends.cuda.gemm_tiles import LONG_BATCH
from tests.support import kernel_launches
from tests.support.ahead_of_time import Machine, compile_launches, disassemble
from tests.support.cuda import TYPICAL
from tests.support.kernel_launches import AWQ, CODEBOOKS, SCALED, SPLIT, Label
from tests.support.machine_code import main_loop, wgmma_hazards

TRITONS = os.environ.get("TRITON", version("triton")).split()
CUDA_12 = (12, 8)
VOLTA = 70
WITH_DOT = ("multiply", "attend")


def cases():
    for triton in TRITONS:
        usual = [Machine(capability, triton) for capability in TYPICAL]
        for machine in usual:
            yield case(machine, kernel_launches.sample)
        without_wgmma = Machine(90, triton, CUDA_12)
        yield case(without_wgmma, kernel_launches.with_dot)
        rare = [Machine(capability, triton, precision="exact") for capability in (70, 75, 86, 90)]
        rare.append(Machine(120, triton, CUDA_12))
        for machine in rare:
            yield case(machine, kernel_launches.sample, pytest.mark.exhaustive)
        for machine in [*usual, without_wgmma, *rare]:
            yield case(machine, kernel_launches.other_tilings, pytest.mark.exhaustive)


def case(machine, launches, *marks):
    name = f"{machine}-{launches.__name__}"
    return pytest.param((machine, launches), id=name, marks=[*marks, pytest.mark.xdist_group(name)])


@pytest.fixture(scope="module", params=list(cases()))
def compiled(request, tmp_path_factory):
    machine, launches = request.param
    with pytest.MonkeyPatch.context() as patch:
        # Triton's disassembler refuses Volta's code, which would stop any scan of the cache.
        if machine.capability == VOLTA:
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("volta")))
        kernels = compile_launches(launches, machine)
    assert set(WITH_DOT) <= {kernel.name for kernel in kernels}
    return machine, list({kernel.key: kernel for kernel in reversed(kernels)}.values())


@pytest.fixture
def machine(compiled):
    return compiled[0]


@pytest.fixture
def kernels(compiled):
    return compiled[1]


@pytest.fixture
def products(kernels):
    """Those on tensor cores."""
    return [kernel for kernel in kernels if kernel.name == "multiply" and kernel.uses_tensor_cores]


def test_the_driver_can_load_them(machine, kernels):
    assert all(kernel.assembler[0] <= machine.driver[0] for kernel in kernels)


def test_they_fit_in_shared_memory(machine, kernels):
    _, most, _ = TYPICAL[machine.capability]
    assert not [(kernel, kernel.shared_bytes) for kernel in kernels if kernel.shared_bytes > most]


def test_decoding_spills_nothing(kernels):
    decoding = [kernel for kernel in kernels if kernel.label.tokens <= LONG_BATCH]
    assert not [(kernel, kernel.spilled_bytes) for kernel in decoding if kernel.spilled_bytes]


def test_16_bits_use_tensor_cores_and_float32_never_does(machine, kernels):
    wanted = machine.precision == "fast" and machine.capability > VOLTA
    for kernel in kernels:
        if kernel.name in WITH_DOT:
            assert kernel.uses_tensor_cores == (wanted and not kernel.label.spare), kernel


def test_hopper_has_wgmma_just_where_the_assembler_is_safe(machine, kernels):
    safe = machine.capability == 90 and kernels[0].assembler >= (13, 3)
    assert any("wgmma" in kernel.ptx for kernel in kernels) == (
        safe and machine.precision == "fast"
    )
    if machine.capability == 90 and machine.driver > CUDA_12:
        assert safe == (not machine.triton.startswith(("3.6.", "3.7.")))


def test_no_register_is_overwritten_while_a_wgmma_reads_it(kernels):
    assert not [k for k in kernels if "wgmma" in k.ptx and wgmma_hazards(k.code)]


def test_the_older_assembler_does_overwrite_them(kernels, tmp_path):
    """This shows that the search for such writes can find them."""
    from triton import knobs

    if not any("wgmma" in kernel.ptx for kernel in kernels):
        pytest.skip("no wgmma")
    [kernel] = [k for k in kernels if k.label == Label(AWQ, 1, SPLIT)]
    source, binary = tmp_path / "kernel.ptx", tmp_path / "kernel.o"
    source.write_text(re.sub(r"\.version \S+", ".version 8.7", kernel.ptx))
    command = [knobs.nvidia.ptxas.path, "--gpu-name=sm_90a", "--fmad=false"]
    subprocess.run([*command, source, "-o", binary], check=True)
    assert wgmma_hazards(disassemble(binary.read_bytes()))


def test_turing_computes_what_ampere_does_with_each_product_in_two_halves(machine, kernels):
    """By the PTX manual, m16n8k16 with a0 to a3, b0 and b1 is m16n8k8 with a0, a1 and b0, and then
    with a2, a3 and b1. Nothing else may differ."""
    result, total = "{ $0, $1, $2, $3 }", "{ $4, $5, $6, $7 }"

    def product(depth, left, right):
        name = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.f16.f16.f32"
        return f"{name} {result}, {{ {left} }}, {{ {right} }}, {total};"

    def halve(call):
        *sums, a0, a1, a2, a3, b0, b1 = call[2].split(", ")
        halves = product(8, "$8, $9", "$10") + r"\0A\09" + product(8, "$11, $12", "$13")
        return halves + call[1] + ", ".join([*sums, a0, a1, b0, a2, a3, b1])

    whole = re.escape(product(16, "$8, $9, $10, $11", "$12, $13")) + r"([^(]*\()([^)]*)"
    lowerings = [kernel.lowerings for kernel in kernels if kernel.lowerings]
    assert bool(lowerings) == (machine.capability == 75 and machine.precision == "fast")
    for turing, ampere in lowerings:
        same = statements(turing) == statements(re.sub(whole, halve, ampere))
        assert same  # named, or pytest would take minutes to show the difference


def statements(llvm):
    body = llvm[llvm.index("\ndefine ") :].partition("\n}")[0]
    return re.sub(r",? ![\w.]+ !\d+", "", body)


def test_every_batch_size_sums_the_same_columns_with_the_same_instruction(products):
    ways = defaultdict(set)
    for kernel in products:
        found = re.findall(r"(?:kWidth|versionMajor) = \d+", kernel.ir)
        ways[kernel.label.what].add(frozenset(found))
    assert all(len(found) == 1 and all(found) for found in ways.values()), ways


def test_loads_run_ahead_and_weights_stay_in_registers(machine, products):
    for kernel in products:
        if kernel.label[1:3] == (1, SPLIT) and machine.capability >= 80:
            loop = main_loop(kernel.code)
            assert [name for name in loop if re.fullmatch(r"LDGSTS\..*\.128", name)], kernel
            slow = [name for name in loop if re.match(r"(LDG|STS|SHFL|I2FP?)\b", name)]
            assert not slow or kernel.label.what in CODEBOOKS, kernel


def test_4_bits_take_few_instructions(products):
    """An H100 issues 5.3 in the time that its memory delivers one weight; a thread has 64."""
    for kernel in products:
        if kernel.label == Label(AWQ, 1, SPLIT):
            assert main_loop(kernel.code).total() / 64 < 5


def test_without_tensor_cores_weights_stay_in_registers_too(machine, kernels):
    found = [k for k in kernels if k.name == "multiply" and not k.uses_tensor_cores]
    if machine.precision == "fast":
        assert bool(found) == (machine.capability < 80)
        assert all(k.shared_bytes < 128 * 128 for k in found if k.label.what == AWQ)


def test_keys_are_rounded_as_the_plain_version_rounds_them(kernels):
    """The interpreter never fuses a product with a sum, so only the compiled code shows this."""
    stores = [kernel for kernel in kernels if kernel.name.startswith("store")]
    # A logarithm has fused products of its own.
    assert not [kernel for kernel in stores if "fma." in kernel.ptx and kernel.label.what != SCALED]

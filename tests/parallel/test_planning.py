"""How a model is divided, and what is refused before any rank starts."""

import re
from dataclasses import replace

import pytest

from halfbyte import LLM, CheckpointError
from halfbyte.backends.cuda import driver
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.errors import SettingError
from halfbyte.options import Settings
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.ranks import placement
from halfbyte.runtime.ranks.plan import rank_plan
from halfbyte.runtime.ranks.shares import head_share, unit_share
from halfbyte.runtime.startup import divide, open_checkpoint, workable_counts
from tests.parallel.models import shape, write_gptq
from tests.support.hollow import write_hollow_gptq

GIB = 1 << 30


@pytest.fixture(autouse=True)
def no_rank_starts(monkeypatch):
    monkeypatch.setattr("halfbyte.runtime.ranks.model.RankProcesses", None)


@pytest.fixture(scope="module")
def mistral_7b(tmp_path_factory):
    return plan_checkpoint(write_hollow_gptq(tmp_path_factory.mktemp("7b")))


@pytest.fixture
def set_gpus(monkeypatch):
    """`set_gpus(24, 8)`: the driver lists idle GPUs of so many GiB."""

    def install(*sizes, old=None):
        gpus = [
            driver.Gpu(i, "GPU", 75 if i == old else 86, 0, 1, size * GIB, "")
            for i, size in enumerate(sizes)
        ]
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(driver, "visible_gpus", lambda: gpus)
        monkeypatch.setattr(driver, "free_bytes", lambda gpu: gpu.total_bytes)
        monkeypatch.setattr("halfbyte.backends.select.obstacle", lambda *_: None)

    return install


@pytest.mark.parametrize(("heads", "kv_heads"), [(64, 8), (28, 4), (9, 3), (5, 5), (7, 1)])
def test_every_head_has_one_rank_which_has_its_kv_head(heads, kv_heads):
    for count in range(1, heads + 1):
        shares = [head_share(heads, kv_heads, rank, count) for rank in range(count)]
        assert [head for share in shares for head in share.query] == list(range(heads))
        for share in shares:
            each = len(share.query) // len(share.kv)
            served = [kv for kv in share.kv for _ in range(each)]
            assert served == [head // (heads // kv_heads) for head in share.query] != []


def test_groups_that_do_not_divide_evenly_stay_whole():
    shares = [unit_share(13824, 128, rank, 8) for rank in range(8)]
    assert [unit for share in shares for unit in share] == list(range(13824))
    assert sorted(len(share) / 128 for share in shares) == [13] * 4 + [14] * 4


@pytest.mark.parametrize(("act_order", "most"), [(False, 0.5), (True, 0.56)])
def test_each_of_two_ranks_packs_about_half_the_layers(tmp_path, act_order, most):
    from halfbyte.backends.cpu.packing import pack
    from halfbyte.native import open_device

    sizes = shape(8, 2, 32, 768) | {"hidden_size": 256, "num_hidden_layers": 1}
    plan = plan_checkpoint(write_gptq(tmp_path, 32, act_order, **sizes))

    def packed(plan):
        return sum(pack(open_device(1), m.load()).nbytes for m in plan.layers[0].matrices)

    for rank in (0, 1):
        share = rank_plan(plan, rank, 2)
        assert packed(share) <= most * packed(plan)
        planned = sum(matrix.nbytes for matrix in share.layers[0].matrices)
        assert packed(share) <= planned < 1.1 * packed(share)
        assert share.layers[0].matrix("down").load().input_index is None


def test_too_many_ranks_are_refused_with_the_counts_that_work(tiny_checkpoint):
    with pytest.raises(SettingError, match=r"is 5, but .* head, .* has 4\. With .* 1 to 4 it runs"):
        LLM(tiny_checkpoint, device="cpu", tensor_parallel_size=5)


@pytest.mark.parametrize("count", [0, -1, 1.5, True, None, "2"])
def test_a_count_is_a_whole_number(tiny_checkpoint, count):
    with pytest.raises(SettingError, match="tensor_parallel_size must be a whole number"):
        LLM(tiny_checkpoint, tensor_parallel_size=count)


def test_without_pytorch_the_extra_is_named(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda _: None)
    with pytest.raises(SettingError, match=re.escape('pip install ".[distributed]"')):
        LLM(tiny_checkpoint, device="cpu", tensor_parallel_size=2)


def test_cpu_ranks_together_stay_within_the_machines_memory(mistral_7b, set_free_memory):
    set_free_memory(16 * GIB)
    division = divide(Settings("m", device="cpu", threads=1, tensor_parallel_size=16), mistral_7b)
    blocks = division.most.blocks
    taken = [r.weight_bytes + r.activation_bytes + blocks * r.block_bytes for r in division.ranks]
    assert 0.7 * 16 * GIB < sum(taken) < 0.9 * 16 * GIB
    # Two ranks keep each of the 8 KV heads.
    ops = open_backend("cpu", BackendOptions(threads=1))
    alone = divide(Settings("m", device="cpu", threads=1), mistral_7b).most
    assert division.most.token_bytes == 2 * alone.token_bytes
    assert division.device == f"16 ranks on {ops.description} each"


def test_cpu_ranks_that_cannot_fit_are_refused(mistral_7b, set_free_memory):
    set_free_memory(5 * GIB)
    settings = Settings(mistral_7b.name, device="cpu", tensor_parallel_size=8)
    with pytest.raises(CheckpointError, match=r"as 8 ranks\. With ") as refusal:
        open_checkpoint(settings)
    counts = workable_counts(settings, mistral_7b)
    assert str(refusal.value).endswith(f" {counts[-1]} it runs.")
    assert counts[:2] == [1, 2]
    open_checkpoint(replace(settings, tensor_parallel_size=counts[-1]))
    with pytest.raises(CheckpointError):
        open_checkpoint(replace(settings, tensor_parallel_size=counts[-1] + 1))


def test_threads_are_divided(mistral_7b):
    def threads(total, count):
        found = placement.place_ranks(mistral_7b, count, "cpu", BackendOptions(threads=total))
        return [one.options.threads for one in found]

    assert (threads(8, 3), threads(2, 4)) == ([3, 3, 2], [1] * 4)


def test_ranks_keep_to_numa_nodes_if_they_fill_them_evenly(mistral_7b, tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"node{cpu % 2}" / f"cpu{cpu}").mkdir(parents=True)
        (tmp_path / f"node{cpu % 2}" / "cpulist").touch()
    monkeypatch.setattr(placement, "NODES", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)

    def cpus(count):
        found = placement.place_ranks(mistral_7b, count, "cpu", BackendOptions(threads=4))
        return [one.cpus for one in found]

    assert (cpus(2), cpus(3)) == ([{0, 2}, {1, 3}], [None] * 3)


def test_ranks_take_gpus_in_order_and_no_more_than_there_are(mistral_7b, set_gpus):
    set_gpus(24, 24, 24)
    found = placement.place_ranks(mistral_7b, 2, "cuda:1", BackendOptions())
    assert [one.device for one in found] == ["cuda:1", "cuda:2"]
    with pytest.raises(SettingError, match=r"GPU, and 2 are visible from cuda:1 up\.$"):
        placement.place_ranks(mistral_7b, 3, "cuda:1", BackendOptions())


def test_the_fullest_gpu_limits_the_cache(mistral_7b, set_gpus):
    set_gpus(24, 8)
    division = divide(Settings("m", tensor_parallel_size=2), mistral_7b)
    first, second = division.ranks
    assert division.most.blocks == second.blocks < first.blocks
    assert division.most.logit_rows == first.logit_rows


def test_a_model_too_large_for_one_gpu_is_told_how_many_it_needs(mistral_7b, set_gpus):
    set_gpus(5, 5, 5, 5)
    counts = workable_counts(Settings("m"), mistral_7b)
    assert counts[0] > 1
    assert counts[-1] == 4
    remedy = f"With --tensor-parallel-size {counts[0]} (to|or) 4 it runs"
    with pytest.raises(CheckpointError, match=f"GPU's; --device cpu .* {remedy}"):
        open_checkpoint(Settings(mistral_7b.name))
    with pytest.raises(SettingError, match=f"4 are visible. {remedy}"):
        open_checkpoint(Settings(mistral_7b.name, tensor_parallel_size=8))


def test_a_context_too_long_for_one_gpu_is_told_how_many_it_needs(mistral_7b, set_gpus):
    set_gpus(7, 7)
    with pytest.raises(SettingError, match=r"--max-model-len .* --tensor-parallel-size 2 it runs"):
        open_checkpoint(Settings(mistral_7b.name, max_model_len=32_768))


def test_gpus_that_compute_in_unlike_types_are_refused(mistral_7b, set_gpus):
    set_gpus(24, 24, 16, old=2)
    settings = Settings(mistral_7b.name, tensor_parallel_size=3)
    with pytest.raises(SettingError, match=r"bfloat16 and cuda:2 .* float16.* 1 or 2 it runs"):
        open_checkpoint(settings)
    open_checkpoint(replace(settings, precision="exact"))

"""From flags and YAML keys to a job."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from halfbyte.cli.batch import COMMAND
from halfbyte.cli.compat.opennmt_job import make_job
from halfbyte.cli.flags import flag_for
from halfbyte.errors import HalfbyteError

# Of translate.py 3.5.1, but for the options of transforms that are refused.
THEIR_KEYS = """config save_config model precision fp32 int8 avg_raw_probs self_attn_type data_type
src tgt tgt_file_prefix output report_align gold_align report_time profile n_src_feats
src_feats_defaults beam_size ratio random_sampling_topk random_sampling_topp random_sampling_temp
seed length_penalty alpha coverage_penalty beta stepwise_penalty min_length max_length
max_length_ratio block_ngram_repeat ignore_when_blocking replace_unk ban_unk_token phrase_table
log_file log_file_level verbose attn_debug align_debug dump_beam n_best with_score gpu_ranks
world_size parallel_mode gpu_backend gpu_verbose_level master_ip master_port timeout batch_size
batch_type gpu transforms quant_layers quant_type w_bit group_size src_subword_model
tgt_subword_model src_subword_nbest tgt_subword_nbest src_subword_alpha tgt_subword_alpha
src_subword_vocab tgt_subword_vocab src_vocab_threshold tgt_vocab_threshold src_subword_type
tgt_subword_type src_onmttok_kwargs tgt_onmttok_kwargs gpt2_pretok src_prefix tgt_prefix src_suffix
tgt_suffix src_seq_length tgt_seq_length"""


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    def have(count):
        monkeypatch.setattr("halfbyte.cli.compat.opennmt_job.usable_gpus", lambda: count)

    have(0)
    return have


def read(arguments):
    values = COMMAND.read(arguments)
    return SimpleNamespace(job=make_job(values), notes=values.notes)


def translate(yaml, flags=""):
    Path("c.yaml").write_text(f"model: m.pt\nsrc: in\ntransforms: [sentencepiece]\n{yaml}\n")
    return read(["-config", "c.yaml", *flags.split()])


def test_every_key_of_translate_is_known():
    assert set(map(flag_for, THEIR_KEYS.split())) <= COMMAND.names.keys()


def test_a_config_brings_their_defaults():
    translation = translate("tgt: None\nprofile: false\nquant_type: ''\ngpu_ranks: []\nbeta: -0.0")
    job, decoding = translation.job, translation.job.decoding
    assert (decoding.search, decoding.beam_size, decoding.n_best) == (True, 5, 1)
    assert (decoding.sampling.max_tokens, decoding.sampling.seed) == (250, None)
    assert (job.output, job.settings.device, job.settings.max_num_seqs) == ("pred.txt", "cpu", 150)
    assert translation.notes == []


def test_without_one_the_defaults_are_ours():
    job = read(["m", "--src", "-"]).job
    assert (job.decoding.search, job.decoding.sampling.max_tokens) == (False, None)
    assert (job.output, job.settings.device, job.settings.max_num_seqs) == ("-", "auto", None)


@pytest.mark.parametrize("flag", ["-beam_size 2", "--beam_size=2", "--beam-size 2", "-beam 2"])
def test_a_flag_wins_in_any_spelling(flag):
    assert translate("beam_size: 9", flag).job.decoding.beam_size == 2


def test_of_two_names_for_one_setting_the_typed_one_wins():
    assert translate("max_length: 9", "--max-tokens 2").job.decoding.sampling.max_tokens == 2
    assert translate("max_tokens: 9", "-max_length 2").job.decoding.sampling.max_tokens == 2
    sampling = translate("random_sampling_topk: 1", "--temperature 0.5").job.decoding.sampling
    assert (sampling.temperature, sampling.top_k) == (0.5, None)


@pytest.mark.parametrize("yaml", ["gpu: 0\ngpu_ranks: [0]", "device: cuda:0"])
def test_a_typed_gpu_wins_over_every_key_that_names_one(gpus, yaml):
    gpus(2)
    assert translate(yaml, "-gpu 1").job.settings.device == "cuda:1"
    assert translate(yaml, "-gpu -1").job.settings.device == "cpu"


def test_their_typed_sampling_flags_win_over_our_keys():
    sampling = translate("temperature: 0.5", "-random_sampling_topk 7").job.decoding.sampling
    assert (sampling.temperature, sampling.top_k) == (1, 7)


def test_a_list_may_begin_with_a_word_that_alone_means_nothing():
    assert translate('ignore_when_blocking: ["~", a]').job.decoding.ignore_when_blocking == (
        "~",
        "a",
    )


def test_values_may_begin_with_a_dash():
    arguments = ["m", "-src", "-", "-seed", "-1", "--stop", "- a", "--stop=-b", "-with_score"]
    arguments += ["--stop", "---", "--stop", "-c", "--stop=--", "-alpha", "-1e-1", "-gpu_ranks"]
    job = read(arguments).job
    assert (job.src, job.with_score, job.decoding.alpha) == ("-", True, -0.1)
    assert job.decoding.sampling.stop == ("- a", "-b", "---", "-c", "--")


def test_a_typed_list_replaces_the_configs():
    assert translate("beam_size: 1\nstop: [' a']").job.decoding.sampling.stop == (" a",)
    assert translate("beam_size: 1\nstop: a", "--stop b").job.decoding.sampling.stop == ("b",)


def test_a_size_may_be_left_to_the_engine():
    assert translate("max_num_batched_tokens: auto").job.settings.max_num_batched_tokens is None


TENSOR_PARALLEL = "world_size: 2\ngpu_ranks: [0, 1]\nparallel_mode: tensor_parallel"


@pytest.mark.parametrize(
    ("count", "yaml", "expected"),
    [
        (2, "gpu: 1", {"device": "cuda:1"}),
        (2, "gpu: 0\ngpu_ranks: [1]", {"device": "cuda:1"}),
        (2, "gpu: -1", {"device": "cpu"}),
        (0, "gpu: 0", {"device": "cpu"}),
        (2, "gpu: 0\ndevice: cpu", {"device": "cpu"}),
        (2, TENSOR_PARALLEL, {"device": "cuda", "tensor_parallel_size": 2}),
        (0, TENSOR_PARALLEL, {"device": "cpu", "tensor_parallel_size": 1}),
        (0, f"{TENSOR_PARALLEL}\ndevice: cpu", {"tensor_parallel_size": 2}),
        (0, "num_shard: 2", {"tensor_parallel_size": 2}),
        (0, "precision: fp32", {"precision": "exact"}),
        (0, "precision: fp16", {"precision": "fast"}),
        (0, "quant_type: bnb_NF4", {"quantize": "nf4"}),
        (0, "batch_size: 60\nbeam_size: 1", {"max_num_seqs": 60}),
        (0, "quant_type: bnb_FP4", {"quantize": "nf4"}),
        (0, "batch_size: 2048\nbatch_type: tokens", {"max_num_batched_tokens": 2048}),
        (0, "batch_size: 80000\nbatch_type: tokens", {"max_num_batched_tokens": 4096}),
    ],
)
def test_their_keys_become_settings(gpus, count, yaml, expected):
    gpus(count)
    settings = translate(yaml).job.settings
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("yaml", "named"),
    [
        ("profile: true", "profile"),
        ("quant_type: bnb_FP4", "NF4 is made"),
        ("quant_type: aawq_gemm", "quant_type"),
        ("precision: int8", "precision int8"),
        ("self_attn_type: scaled-dot", "self_attn_type"),
        ("random_sampling_temp: 0.5", "random_sampling_temp"),
        ("world_size: 2", "world_size"),
        ("src_prefix: a", "src_prefix"),
        ("transforms: [sentencepiece, filtertoolong]", "filtertoolong"),
        ("transforms: []", "transforms"),
    ],
)
def test_a_key_that_has_no_effect_is_named(yaml, named):
    [note] = translate(yaml).notes
    assert named in note


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("coverage_penalty: wu", "coverage_penalty in c.yaml .wu. is not supported"),
        ("replace_unk: true", "replace_unk"),
        ("tgt: gold.txt", "tgt in c.yaml"),
        ("beem_size: 2", "did you mean beam_size"),
        ("random_sampling_top: 2", "random_sampling_topk or random_sampling_topp"),
        ("beam_size: five", "beam_size in c.yaml cannot be 'five'"),
        ("alpha: 0,6", "written like 0.9"),
        ("beam_size: [1, 2]", "one value"),
        ("n_best: 6", "beam_size"),
        ("random_sampling_topp: 2", "from 0 to 1"),
        ("model: [a.pt, b.pt]", "ensembles"),
        ("src: None", "Give --src"),
        ("transforms: [normalize]", "normalize"),
        ("transforms: [sentencepiece, prefix]", "after the tokenizer"),
        ("transforms: [onmt_tokenize]\nsrc_subword_type: bpe", "converted from"),
        ("src_subword_model: /mnt/author/tokenizer.model", "src_subword_model .* not a file"),
        ("src_subword_model: .", "src_subword_model .* not a file"),
        ("quant_type: bnb_NF4\nquant_layers: [w_1, w_2]", "quant_layers .* or none"),
        ("output: ${OUT}/pred.txt", "variables are not expanded"),
        ("stop: x", "--beam-size 1"),
        ("encoding: rot13", "must be an encoding"),
        ("max_num_seqs: 2", "at least beam_size"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(yaml, message):
    with pytest.raises(HalfbyteError, match=message):
        translate(yaml)


def test_the_authors_paths_are_looked_for_beside_the_config():
    Path("m.pt").touch()
    translation = translate(r"model: C:\author\m.pt")
    assert translation.job.settings.model == "m.pt"
    assert "does not exist" in translation.notes[0]

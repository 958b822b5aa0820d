"""What `hf_overrides` says gives the model that a config saying so would, or is refused."""

import pytest

from halfbyte.errors import SettingError
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import assert_refused, edit_json
from tests.models.twins import write_consolidated, write_gguf
from tests.support import corpus
from tests.support.tiny import write_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def rope_and_context(model, overrides=None):
    config = plan_checkpoint(model, hf_overrides=overrides).config
    return config.attention[0].rope, config.context


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_theta": 5e5},
        {"rope_scaling": YARN},
        {"rope_scaling": LINEAR, "rope_theta": 50.0},
        {"max_position_embeddings": 4096},
    ],
)
def test_rope_and_the_context_are_overridden_in_every_layout(tmp_path, overrides):
    plain = write_tiny(tmp_path / "plain", "mistral", rope_theta=2e4)
    nested = write_tiny(tmp_path / "nested", "mistral")
    with edit_json(nested / "config.json") as config:
        del config["rope_theta"]
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": 2e4}
    twins = write_gguf(plain, tmp_path / "x.gguf"), write_consolidated(plain, tmp_path / "native")
    edited = write_tiny(tmp_path / "edited", "mistral", **{"rope_theta": 2e4} | overrides)
    assert rope_and_context(edited) != rope_and_context(plain)
    for model in (plain, nested, *twins):
        assert rope_and_context(model, overrides) == rope_and_context(edited), model


def test_a_scaling_is_replaced_or_removed_and_survives_another_theta(tmp_path):
    model = write_tiny(tmp_path, rope_scaling=YARN | {"rope_theta": 7e4}, rope_theta=...)
    own, _ = rope_and_context(model)
    assert rope_and_context(model, {"rope_theta": 9.0})[0].scaling == own.scaling
    removed, context = rope_and_context(model, {"rope_scaling": None})
    assert (removed.theta, removed.scaling, context) == (7e4, None, 2048)
    assert rope_and_context(model, {"rope_parameters": LINEAR})[0].scaling.factor == 2


@pytest.mark.parametrize("overrides", [{"rope_theta": 77.0}, {"text_config": {"rope_theta": 77.0}}])
def test_they_reach_a_nested_language_model(overrides):
    assert rope_and_context(corpus.case("mistral3-vision-w4a16").path, overrides)[0].theta == 77


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("base-bf16", {"rope_thetta": 1.0}),
        ("base-bf16", {"text_config": {"rope_theta": 5.0}}),
        ("gguf-q4-k-m", {"rms_norm_eps": 1e-3}),
        ("mistral3-vision-w4a16", {"vision_config": {"patch_size": 8}}),
    ],
)
def test_an_entry_that_would_do_nothing_is_refused(case, overrides):
    with pytest.raises(SettingError, match=next(iter(overrides))):
        rope_and_context(corpus.case(case).path, overrides)


def test_a_bad_value_is_blamed_on_the_overrides(tiny_checkpoint):
    assert_refused(tiny_checkpoint, "--hf-overrides", "rope_theta", hf_overrides={"rope_theta": -1})

"""A secret that was never filled in stops the server, wherever it comes from."""

import shlex

import pytest

from halfbyte.cli.ray_app import read_args
from halfbyte.errors import SettingError
from tests.cli.test_serve_flags import read, setting

KEY_VARIABLES = ["API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"]
UNFILLED = [
    *("${API_KEY}", "${API_KEY:-}", "sk-${SUFFIX}", "$API_KEY", "$api_key", "$(API_KEY)"),
    *("${{ secrets.KEY }}", "{{ .Values.key }}", "%API_KEY%", "<no value>", "<your-api-key>"),
    *('"$API_KEY"', '""', "''", "None", "undefined", "$apiKey"),
]


@pytest.mark.parametrize("blank", ["", " \n"])
@pytest.mark.parametrize("name", [*KEY_VARIABLES, "LLAMA_ARG_API_KEY_FILE"])
def test_a_blank_key_variable_is_refused(name, blank):
    with pytest.raises(SettingError, match=f"^{name} is set but blank"):
        read("M", **{name: blank})
    with pytest.raises(SettingError, match=f"^{name} is set but blank"):
        read_args({"model": "M"}, {name: blank})


def test_a_blank_variable_does_not_hide_a_key_from_elsewhere():
    assert setting("M --api-key k", "api_keys", API_KEY="") == ("k",)
    assert setting("M", "api_keys", API_KEY="k", VLLM_API_KEY="") == ("k",)
    assert setting("M", "api_keys", API_KEY="", VLLM_API_KEY="k") == ("k",)


def test_a_blank_hub_token_is_no_token():
    assert read("M", HF_TOKEN="").variables == {}


@pytest.mark.parametrize("text", UNFILLED)
def test_a_placeholder_is_no_secret_in_any_source(text, tmp_path):
    quoted = text.replace("'", "''")
    (tmp_path / "key.yaml").write_text(f"api-key: [real, '{quoted}']")
    (tmp_path / "token.yaml").write_text(f"hf-token: '{quoted}'")
    (tmp_path / "keys").write_text(f"real\n{text}\n")
    lines = [f"--config {tmp_path}/key.yaml", f"--config {tmp_path}/token.yaml"]
    lines += [f"--api-key {shlex.quote(text)}", f"--api-key-file {tmp_path}/keys"]
    for line in lines:
        with pytest.raises(SettingError, match="placeholder"):
            read(f"M {line}")
    for name in (*KEY_VARIABLES, "HF_TOKEN"):
        with pytest.raises(SettingError, match=f"^{name} .* placeholder"):
            read("M", **{name: text})
    with pytest.raises(SettingError, match="placeholder"):
        read_args({"model": "M", "api_key": text}, {})


@pytest.mark.parametrize("key", ["EMPTY", "token-abc123", "$2b$12$x/Y.z", "pa$$word", "$ecret{1"])
def test_a_key_may_hold_any_sign(key):
    assert setting("M", "api_keys", API_KEY=key) == (key,)


def test_a_refusal_does_not_repeat_the_secret():
    with pytest.raises(SettingError) as refusal:
        read("M", API_KEY="hunter2-${SUFFIX}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("api-key: ${API_KEY}", "api-key in .* placeholder"),
        ("api-key: !ENV API_KEY", "line 1, has the tag !ENV"),
        ("api-key-file:", "needs a value"),
        ("ssl-certfile:", "needs a value"),
        ("served-model-name: [a, 'b-${STAGE}']", r"served-model-name in .* holds \${STAGE}"),
        ("chat-template: ${TEMPLATE}", r"holds \${TEMPLATE}"),
    ],
)
def test_a_config_file_expands_nothing_and_says_so(line, message, tmp_path):
    (tmp_path / "serve.yaml").write_text(line)
    with pytest.raises(SettingError, match=message):
        read(f"M --config {tmp_path}/serve.yaml")


def test_a_template_in_a_config_file_may_hold_a_dollar_and_braces(tmp_path):
    (tmp_path / "serve.yaml").write_text("chat-template: 'Pay ${{ price }}'")
    assert setting(f"M --config {tmp_path}/serve.yaml", "chat_template") == "Pay ${{ price }}"


def test_a_key_file_adds_its_keys_and_must_hold_one(tmp_path):
    line = f"M --api-key-file {tmp_path}/keys"
    with pytest.raises(SettingError, match="No such file"):
        read(line)
    (tmp_path / "keys").write_text("# ours\n\n")
    with pytest.raises(SettingError, match="holds no key"):
        read(line)
    (tmp_path / "keys").write_text("b\n# ours\n c \n", "utf-8-sig", newline="\r\n")
    assert setting(line, "api_keys", LLAMA_API_KEY="a1, a2") == ("a1", "a2", "b", "c")

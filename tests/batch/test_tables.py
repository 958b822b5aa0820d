"""A table is answered as its JSON Lines twin is, however it was saved, and comes back whole."""

import csv
import io
import json
import shutil
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from halfbyte.batch.columns import PromptColumns
from halfbyte.batch.job import BatchJob
from halfbyte.batch.journal import Journal
from halfbyte.batch.tables.delimited import delimited_row
from halfbyte.batch.tables.rows import TableInput
from halfbyte.errors import HalfbyteError
from halfbyte.options import Settings
from tests.batch.test_journal import SAMPLE, SAMPLE_LINES, SAMPLE_OPTIONS
from tests.support.batch import THINKS, THOUGHT, run_forked

PROMPTS = ["one, two; three", 'a "line"\nand another', "café"]
CLEAN = 'id,prompt\n1,"one, two; three"\n2,"a ""line""\nand another"\n3,café\n'
SEEDED = "--max-tokens", 4, "--seed", 1
ADDED = ["generated_text", "finish_reason", "error"]


@pytest.fixture
def run(batch, tiny_checkpoint):
    def run(content, *flags, src="in.csv", output="out.jsonl"):
        return batch(content, tiny_checkpoint, *SEEDED, *flags, src=src, output=output)

    return run


@pytest.fixture
def expected(run, known=[]):  # noqa: B006  (computed once)
    if not known:
        known += answers(run([{"prompt": prompt} for prompt in PROMPTS], src="twin.jsonl"))
    return known


def answers(ran):
    assert ran.status == 0
    return [record["generated_text"] for record in ran.records]


def rows_of(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def parquet(**columns):
    pq.write_table(pa.table(columns), out := io.BytesIO())
    return out.getvalue()


SAVED_BY_EXCEL = (
    '\ufeffsep=;\r\nMy prompts;\r\n;\r\nID; Prompt \r\n1;"one, two; three"\r\n;\r\n'
    '2;"a ""line""\r\nand another"\r\n\r\n3;café ;\r\n;\r\n'
)
SAVED = {
    "clean": CLEAN,
    "excel": SAVED_BY_EXCEL,
    "unicode text": CLEAN.replace("1,", "1\t").replace("2,", "2\t").replace("3,", "3\t")
    .replace("id,", "id\t").encode("utf-16"),
    "one column": 'prompt\none, two; three\n"a ""line""\nand another"\ncafé',
    "a comma in a name": SAVED_BY_EXCEL.replace("ID;", "ID, old;"),
    "titled as its column": "Prompt,\n" + CLEAN,
    "old line ends": CLEAN.replace("\n", "\r"),
    "parquet": parquet(id=[1, 2, 3], Prompt=PROMPTS),
}  # fmt: skip


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.slow
def test_the_answers_do_not_depend_on_how_a_table_was_saved(run, expected, how):
    assert answers(run(SAVED[how])) == expected


def requests_in(content, column=None, template=None):
    kind = "csv" if isinstance(content, str) else "parquet"
    Path("in").write_bytes(content.encode() if kind == "csv" else content)
    columns = PromptColumns(column, template)
    job = BatchJob(settings=Settings(model="m"), src="in", output="-", columns=columns)
    with Path("in").open("rb") as file:
        return [json.loads(line.text) for line in TableInput(file, "in", job, kind).lines()]


@pytest.mark.parametrize(
    ("content", "column", "prompts"),
    [
        ("text\na\nText, please\nb\n", "text", ["a", "Text, please", "b"]),
        ("Text\nid,text\n1,a\n", "text", ["a"]),
        ("id,text,notes\n1,text\n2,a\n", "text", ["text", "a"]),
        ("Column:,Text\ntext,id,x\na,1,2\n", "text", ["a"]),
        ("id,text,yes;no\n1,a,2\n", "text", ["a"]),
        ("Question, in full\na, b\n", "question, in full", ["a, b"]),
        ('"Long\nname";id\na;1\n', "long name", ["a"]),
        ("Cafe\u0301,id\na,1\n", "caf\u00e9", ["a"]),
        ('id\ttext\n1\t"Hi" she said\n2\t"a\n', "text", ['"Hi" she said', '"a']),
        ('id\ttext\n1\t"if a:\n\tb"\n', "text", ["if a:\n\tb"]),
    ],
)
def test_the_header_and_the_dialect_are_those_that_fit_the_rows(batch, content, column, prompts):
    assert requests_in(content, column) == [{"prompt": prompt} for prompt in prompts]


def test_settings_are_read_as_pandas_and_data_sets_write_them(batch):
    wanted = {"prompt": "a", "seed": 7, "stop": "5", "tools": [{"type": "function"}]}
    cells = {"prompt": ["a"], "seed": [7.0], "stop": ["5"], "tools": ['[{"type": "function"}]']}
    as_csv = 'prompt,seed,stop,tools\na,7.0,5,"[{""type"": ""function""}]"\n'
    for table in (as_csv, parquet(**cells)):
        assert json.dumps(requests_in(table)) == json.dumps([wanted])
    chat = [{"role": "user", "content": "a"}]
    assert requests_in(parquet(messages=[json.dumps(chat)]), "messages") == [{"prompt": chat}]


def test_parquets_numbers_and_dates_are_shown_as_they_were_written(batch):
    times = pa.array([[{"at": 1}]], pa.list_(pa.struct({"at": pa.timestamp("ns")})))
    table = parquet(a=pa.array([0.1], pa.float32()), b=times)
    prompt = '0.1 [{"at": "1970-01-01 00:00:00.000000001"}]'
    assert requests_in(table, template="{a} {b}") == [{"prompt": prompt}]


@pytest.mark.parametrize("output", ["out.csv", None])
def test_a_table_comes_back_in_its_own_dialect(run, expected, output):
    ran = run(SAVED["excel"], output=output)
    text = ran.output or ran.stdout
    header, *rows = rows_of(text.removeprefix("\ufeff"), ";")
    assert (text[0], header) == ("\ufeff", ["ID", "Prompt ", *ADDED])
    assert [(row[0], row[2].removeprefix("'")) for row in rows] == [
        *zip("123", expected, strict=True)
    ]


@pytest.mark.slow
def test_parquet_keeps_its_types_and_replaces_earlier_answers(tiny_checkpoint, expected):
    from halfbyte.cli.batch import batch

    own = {"text": PROMPTS, "day": [date(2020, 1, 2), None, None], "error": [[1], [], None]}
    Path("in.parquet").write_bytes(parquet(**own))
    Path("in.csv").write_text(CLEAN.replace("prompt", "text"))
    for src in ("in.csv", "in.parquet"):
        flags = f"--src {src} --output out.parquet --column text --threads 1".split()
        assert batch([str(tiny_checkpoint), *flags, *map(str, SEEDED)]) == 0
        written = pq.read_table("out.parquet").to_pydict()
        assert (written["text"], written["generated_text"]) == (PROMPTS, expected)
    assert (written["day"], written["input_error"]) == (own["day"], own["error"])


@pytest.mark.parametrize(
    ("content", "src"),
    [
        ("Full name,seed\n{a},7\n", "in.txt"),
        ([{"full name": "{a}", "seed": 7, "prompt": "x"}], "in.jsonl"),
    ],
)
@pytest.mark.slow
def test_a_template_is_filled_from_columns_which_are_then_no_settings(run, content, src):
    twin = answers(run([{"prompt": "{{a} is 7}"}], src="twin.jsonl"))
    assert answers(run(content, "--prompt-template", "{{{full NAME} is {seed}}}", src=src)) == twin


def test_a_column_of_json_lines_can_be_named(run, expected):
    lines = [{"details": prompt} for prompt in PROMPTS]
    ran = run([*lines, {"other": "a"}], "--column", "details", src="in.txt", output="new.jsonl")
    *answered, failed = ran.records
    assert [record["generated_text"] for record in answered] == expected
    assert "no column 'details', only 'other'" in failed["error"]["message"]


def test_beside_a_prompt_column_others_are_settings_and_a_failed_row_is_named(run):
    table = 'Title\nprompt,Choice\na,"[""=1+1""]"\n\n,"[""b""]"\nc,\n'
    ran = run(table, "--max-tokens", 9, output="out.csv")
    chosen, empty, free = rows_of(ran.output)[1:]
    assert (chosen[2:], free[3:]) == (["'=1+1", "stop", ""], ["length", ""])
    assert (ran.status, empty[4]) == (3, "The row has no prompt.")
    assert "Row 5: The row has no prompt." in ran.log


def test_a_thought_has_a_column_of_its_own(run):
    table = parquet(messages=[[{"role": "user", "content": "a"}]], choice=[[THOUGHT]])
    ran = run(table, "--chat-template", THINKS, "--max-tokens", 40, output="out.tsv")
    row = dict(zip(*rows_of(ran.output, "\t"), strict=True))
    assert (row["reasoning"], row["generated_text"]) == ("maybe 5", "7")


def test_json_lines_from_a_table_hold_lists_as_its_twins_do(run):
    flags = "--beam-size", 2, "--n-best", 2
    (twin,) = run([{"prompt": "a"}], *flags, src="twin.jsonl").records
    assert run("prompt\na\n", *flags).records == [twin]


def test_a_name_that_hides_or_promises_a_format_gets_a_warning(run):
    assert "give --format csv" in run(CLEAN, src="in.txt").log
    assert "--format" not in run("a prompt, no header\n", src="in.txt").log
    assert "out.xlsx will have the format csv" in run(CLEAN, output="out.xlsx").log


def test_a_formula_stays_text_and_a_number_stays_a_number():
    formulas = ["=A1", " =A1", "+A1", "-2+3", "@SUM(1)", "\tx", "- item", "-1e3*2"]
    others = ["-5", "+1,5", "-1e-3", "-5%", "-", "a=b", ""]
    assert rows_of(delimited_row(formulas + others, ",")) == [[f"'{x}" for x in formulas] + others]


def test_every_answer_fits_the_schema_unless_its_line_has_another_format(run):
    Path("schema.json").write_text('{"enum": [[1], [2]]}')
    lines = [{"prompt": "a"}, {"prompt": "a", "top_k": 5}, {"prompt": "a", "regex": "3"}]
    ran = run(lines, "--json-schema", "schema.json", "--max-tokens", 99, src="in.jsonl")
    *fitting, own = map(json.loads, answers(ran))
    assert own == 3
    assert all(answer in ([1], [2]) for answer in fitting)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("Title\nid;question\n1;a\n", [], "only 'id', 'question'.*--column"),
        (CLEAN, ["--prompt-template", "{id} {txet}"], "no column 'txet'"),
        ("id,prompt\n1,a\n2,b, c\n", [], "Row 3 .* 3 cells.*double quotes"),
        ('id,prompt\n1,"a\n2,b\n', [], "Row 2 .*must end with one"),
        ("prompt,prompt\na,b\n", [], "2 columns are named"),
        (CLEAN.encode("cp1252"), [], "line 5.*--encoding"),
        (SAVED["parquet"][:-9], [], "cannot be read as Parquet"),
        (b"PK\x03\x04", [], "Excel.*CSV"),
        ("\n", [], "empty"),
        (CLEAN, ["--json-schema", "no.json"], "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_ambiguous_is_refused_before_the_model_is_read(batch, content, flags, message):
    with pytest.raises(HalfbyteError, match=message):
        batch(content, "./no/such/model", *flags, src="in.csv")


@pytest.mark.parametrize("template", ["{{text}}", "{text", '{"a": 1} {text}', "{} {text}"])
def test_a_template_with_stray_braces_is_refused(template):
    with pytest.raises(HalfbyteError, match="for a brace itself"):
        PromptColumns(prompt_template=template)


def test_a_stopped_table_is_finished_although_it_was_saved_anew(run, expected, monkeypatch):
    add = Journal.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run(CLEAN)
    with pytest.raises(HalfbyteError, match="input has changed"):
        run(CLEAN, "--prompt-template", "{prompt}!")
    ran = run(SAVED["excel"])
    assert "Resuming: 1 of 3" in ran.log
    assert answers(ran) == expected


def test_a_later_release_finishes_a_table_from_version_2(batch, trained_checkpoint, monkeypatch):
    """The sample was stopped after its first answer. Never regenerate it."""
    monkeypatch.setattr("halfbyte.batch.identity.version", lambda _: "99.0")
    shutil.copy(SAMPLE.with_name("version-2.halfbyte-resume"), "out.csv.halfbyte-resume")
    flags = *SAMPLE_OPTIONS, 24, "--prompt-template", "What is the capital of {country}?"
    ran = batch(
        "country\nFrance\nFrance\n", trained_checkpoint, *flags, src="in.csv", output="out.csv"
    )
    assert "Resuming: 1 of 2" in ran.log
    assert (
        rows_of(ran.output)[1:] == [["France", "The capital of France is Paris.", "stop", ""]] * 2
    )


@pytest.mark.slow
def test_a_table_can_be_piped_in(tiny_checkpoint, expected, capfd):
    flags = "--src", "-", "--column", "prompt", *SEEDED
    assert run_forked(tiny_checkpoint, *flags, stdin=CLEAN.encode()) == 0
    assert [row[2].removeprefix("'") for row in rows_of(capfd.readouterr().out)[1:]] == expected


def test_a_run_that_the_first_release_began_on_a_csv_file_is_finished_as_lines(
    batch, trained_checkpoint
):
    shutil.copy(SAMPLE, "out.csv.halfbyte-resume")
    options = trained_checkpoint, *SAMPLE_OPTIONS, 24
    ran = batch(SAMPLE_LINES, *options, src="in.csv", output="out.csv")
    assert "Resuming: 3 of 4" in ran.log
    assert ran.lines[0] == ran.lines[3] == "The capital of France is Paris."

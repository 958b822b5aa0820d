"""`halfbyte bench`, on a clock that the test controls."""

import itertools
import re
from types import SimpleNamespace

from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.cli.bench import bench
from halfbyte.frontend import speed
from tests.support.tiny import write_tiny


def test_rates_are_tokens_over_time_and_the_prompt_fits_the_context(tmp_path, monkeypatch, capsys):
    # The clock is read at the start, at each stream's first token and at the end.
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(CpuBackend, "measure_bandwidth", lambda _: 1e8)
    model = write_tiny(tmp_path, max_position_embeddings=101)
    assert bench([str(model), "--threads", "1", "--precision", "exact", "--draft", "off"]) == 0
    printed = capsys.readouterr().out

    weight_bytes = 4 * 128 * (2 * (128 + 64 + 64 + 128 + 3 * 192) + 512)
    assert [" ".join(line.split()) for line in printed.splitlines()[2:]] == [
        "One stream, decoding 32.0 tokens/s",
        "Prefill of 100 tokens 100.0 tokens/s",
        f"60 prompts, 16 tokens in, 16 out {60 * 32 / 61:.1f} tokens/s, in and out together",
        f"Memory bandwidth 0.1 GB/s, of which decoding reaches {32 * weight_bytes / 1e8:.0%}",
    ]


def test_it_says_how_many_drafted_tokens_were_accepted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(CpuBackend, "measure_bandwidth", lambda _: 1e8)
    model = write_tiny(tmp_path, max_position_embeddings=101)
    assert bench([str(model), "--threads", "1", "--draft", str(model)]) == 0
    accepted, drafted = re.search(r"\((\d+) of (\d+) accepted", capsys.readouterr().out).groups()
    assert 0 < int(accepted) <= int(drafted)

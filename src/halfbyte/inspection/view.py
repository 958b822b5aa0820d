"""Lays an `inspect` report out for people: the facts first, and the verdict last."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.inspection.report import (
    Architecture,
    ExpertsSummary,
    FormatSummary,
    Memory,
    Quantization,
    Report,
    Source,
    TokenizerSummary,
    VisionSummary,
)
from halfbyte.runtime.memory import format_bytes
from halfbyte.runtime.ranks.placement import listed

MAX_WIDTH = 100
BAR_WIDTH = 32
ASCII_GLYPHS = str.maketrans("·×█▓▒░✓✗•…␣↵", "|x#=+.+x*~_$")

Section = tuple[str, RenderableType]


def show(report: Report) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, MAX_WIDTH)
    facts = Table.grid(Column(style="bold cyan", no_wrap=True), _column(), padding=(1, 2))
    for title, body in _sections(report):
        facts.add_row(title, body)
    with console.capture() as page:
        console.print(_text(report.model, "bold"), soft_wrap=True)
        if facts.row_count:
            console.print(Padding(facts, (1, 0, 0, 2), expand=False))
        console.print()
        console.print(_verdict(report))
        for refusal in report.refusals:  # left unbroken, since paths in it get copied
            console.print(_text(refusal), soft_wrap=True)
    printed = "\n".join(line.rstrip() for line in page.get().splitlines())
    print(printed.translate(ASCII_GLYPHS) if console.options.ascii_only else printed)


def _sections(report: Report) -> Iterator[Section]:
    model = report.architecture
    if model and report.source and report.quantization:
        yield "Model", Group(*_model(model, report.experts))
        yield "Files", Group(*_files(report.source))
        yield "Weights", Group(*_weights(report.quantization))
    if report.tokenizer:
        yield "Text", _tokenizer(report.tokenizer)
    if report.vision or report.vision_problem:
        yield "Vision", Group(*_vision(report.vision, report.vision_problem))
    if model and report.memory:
        yield "Memory", _memory(report.memory)
        yield "Device", _device(report.memory, report.shard_counts)
    if remarks := [note for note in report.notes if note != report.vision_problem]:
        notes = Table.grid(Column(style="yellow"), _column(), padding=(0, 1))
        for note in remarks:
            notes.add_row("•", _text(note))
        yield "Notes", notes


def _verdict(report: Report) -> Text:
    if not (report.loads and report.memory and report.architecture):
        return Text("✗ This model will not load.", "bold red")
    context, whole = report.memory.context, report.architecture.context
    extent = (
        f"its whole context of {whole:,} tokens"
        if context == whole
        else f"a context of {context:,} of its {whole:,} tokens"
    )
    return Text.assemble(("✓ This model will load", "bold green"), f", with {extent}.")


def _model(model: Architecture, experts: ExpertsSummary | None) -> Iterator[Text]:
    has_dense_layers = not experts or experts.layers < model.layers
    yield _line(
        _text(model.name, "bold"),
        f"{_short_count(model.parameters)} parameters",
        _counted(model.layers, "layer"),
        f"context {model.context:,}",
    )
    yield _line(
        f"hidden {model.hidden_size:,}",
        f"feed-forward {model.intermediate_size:,}" if has_dense_layers else None,
        f"vocabulary {model.vocab_size:,}",
        "tied head" if model.tied_head else None,
    )
    if experts:
        where = f" in {_counted(experts.layers, 'layer')}" if has_dense_layers else ""
        yield _line(
            f"{experts.per_token} of {experts.count} experts of {experts.width:,}{where}",
            f"shared expert of {experts.shared_width:,}" if experts.shared_width else None,
            f"{_short_count(experts.active_parameters)} parameters a token",
        )
    windows, latent = Counter(filter(None, model.sliding_windows)), model.latent_dim
    yield _line(
        _counted(model.heads, "head") + ("" if latent else f" of {model.head_dim}"),
        f"one latent of {latent} and one rotary key of {model.head_dim - latent}"
        if latent
        else _counted(model.kv_heads, "KV head"),
        *(
            f"window {window:,}" + (f" in {_counted(n, 'layer')}" if n < model.layers else "")
            for window, n in windows.items()
        ),
        _counted(model.recurrent_layers, "recurrent layer") if model.recurrent_layers else None,
    )
    yield _line(
        f"RoPE theta {model.rope_theta:,.10g}",
        f"{model.rope_scaling} scaling ×{model.rope_factor:g}" if model.rope_scaling else None,
    )


def _vision(vision: VisionSummary | None, problem: str | None) -> Iterator[Text]:
    if vision:
        yield _line(
            f"{_short_count(vision.parameters)} parameters",
            _counted(vision.layers, "layer"),
            f"hidden {vision.hidden_size:,}",
            " + ".join(vision.formats),
            format_bytes(vision.bytes),
        )
        yield _line(
            f"square images up to {vision.longest_side:,} pixels a side",
            f"{vision.most_tokens:,} tokens each at most",
        )
    if problem:
        yield _text(problem, "yellow")


def _files(source: Source) -> Iterator[Text]:
    first, *others = (PurePath(file).name for file in source.files)
    yield _line(
        f"{source.layout} layout",
        format_bytes(sum(source.files.values())),
        f"{first} and {len(others)} more" if others else first,
        f"commit {source.commit[:7]}" if source.commit else None,
    )
    if source.adapter:
        yield _line(f"LoRA adapter {source.adapter}", "applied unmerged")
    for name, path in source.adapters.items():
        yield _line(f"LoRA adapter {path}", f"for requests that name {name}")


def _weights(quantization: Quantization) -> Iterator[RenderableType]:
    table = Table.grid(_column(), _number_column(), _number_column(), padding=(0, 3))
    totals = sum((Counter(stored.parts) for stored in quantization.formats), Counter[str]())
    for stored in quantization.formats:
        parts = Padding(Text(_parts(stored, totals), "dim"), (0, 0, 0, 2))
        name = Group(_text(stored.name, "bold"), parts)
        bits = 8 * stored.bytes / stored.parameters
        table.add_row(name, f"{bits:.2f} bits", format_bytes(stored.bytes))
    yield table
    if quantization.on_load:
        yield Text.assemble("The layers become ", (quantization.on_load, "bold"), " as they load.")


def _parts(stored: FormatSummary, totals: Counter[str]) -> str:
    """Lists a format's matrices, like "embedding, q, k, v (16 of 32)". Figures count layers."""
    names = {
        part: f"{part} ({count} of {totals[part]})" if count < totals[part] else part
        for part, count in stored.parts.items()
    }
    in_layers = totals.keys() - {EMBEDDING.role, HEAD.role}
    if all(stored.parts.get(part) == totals[part] for part in in_layers):
        names |= dict.fromkeys(in_layers, "every layer")
    return ", ".join(dict.fromkeys(names.values()))


def _tokenizer(tokenizer: TokenizerSummary) -> Table:
    table = Table.grid(Column(style="dim", no_wrap=True), _column(), padding=(0, 2))
    table.add_row("tokenizer", _text(tokenizer.description))
    no_chat = Text("no template: completions work, and chat needs --chat-template", "yellow")
    table.add_row("chat", _text(tokenizer.chat_format) if tokenizer.chat_format else no_chat)
    table.add_row("stops at", _text("  ".join(tokenizer.stop_tokens) or "nothing"))
    if tokenizer.sample_prompt is not None:
        table.add_row("a prompt", _with_white_space(tokenizer.sample_prompt))
    return table


def _with_white_space(prompt: str) -> Text:
    """Shows a space as ␣ and a line feed as ↵. Any other white space is escaped."""
    lines = prompt.replace(" ", "␣").replace("\n", "↵\n").removesuffix("\n").split("\n")
    shown = Text("\n").join(map(_text, lines))
    shown.highlight_regex("[␣↵]", "dim")
    return shown


def _memory(memory: Memory) -> Group:
    per_token = f"{format_bytes(memory.bytes_per_token)} a token"
    tokens = memory.context or BLOCK_TOKENS  # the least that a model can start with
    shares = [
        (Text("█", "blue"), "weights", memory.weight_bytes, ""),
        (Text("▓", "magenta"), "activations", memory.activation_bytes, ""),
        (
            Text("▒", "green"),
            f"{tokens:,} tokens of context",
            memory.context_bytes,
            per_token,
        ),
    ]
    if memory.vision_bytes:
        shares.insert(1, (Text("█", "cyan"), "vision", memory.vision_bytes, ""))
    needed = sum(size for _, _, size, _ in shares)
    bar = Text()
    legend = Table.grid(Column(), _column(), _number_column(), _column("dim"), padding=(0, 2))
    for mark, label, size, remark in shares:
        legend.add_row(mark, label, format_bytes(size), remark)
        cells = max(round(BAR_WIDTH * size / max(needed, memory.free_bytes)), 1)
        bar.append(mark.plain * cells, mark.style if memory.context else "red")
    bar.append("░" * (BAR_WIDTH - len(bar)), "dim")
    bar.append(f"  {format_bytes(needed)} needed, {format_bytes(memory.free_bytes)} free")
    lines: list[RenderableType] = [bar, legend]
    if memory.cache_tokens > memory.context:
        lines.append(Text(f"The cache can hold {memory.cache_tokens:,} tokens over all requests."))
    return Group(*lines)


def _device(memory: Memory, shard_counts: list[int]) -> Group:
    lines = [_line(memory.device, f"{memory.precision} precision")]
    if len(memory.ranks) > 1:
        for index, rank in enumerate(memory.ranks):
            weights, token = map(format_bytes, (rank.weight_bytes, rank.bytes_per_token))
            lines.append(_line(f"rank {index}", f"{weights} of weights", f"{token} a token"))
    if shard_counts:
        shards = "1 shard" if shard_counts == [1] else f"{listed(shard_counts)} shards"
        lines.append(_line(f"runs on {shards}", "see --tensor-parallel-size"))
    return Group(*lines)


def _line(*facts: Text | str | None) -> Text:
    texts = [_text(fact) if isinstance(fact, str) else fact for fact in facts if fact]
    return Text.assemble((" · ", "dim")).join(texts)


def _text(words: str, style: str = "") -> Text:
    """Returns a checkpoint's words as plain text, with any control characters escaped."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in words), style)


def _column(style: str = "") -> Column:
    return Column(overflow="fold", style=style)


def _number_column() -> Column:
    return Column(justify="right", no_wrap=True)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _short_count(count: int) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{letter}"
    return str(count)

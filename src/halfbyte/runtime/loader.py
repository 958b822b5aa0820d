"""From a load plan to a `Runner`."""

import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from halfbyte.backends.protocol import Backend
from halfbyte.checkpoint.plan import LoadPlan, Vector, text_only
from halfbyte.errors import CheckpointError
from halfbyte.models.decoder import Decoder, Layer
from halfbyte.models.layers import Attention, FeedForward, HeadNorms, Norm
from halfbyte.models.rope import rotary_of
from halfbyte.models.vision import load_tower
from halfbyte.models.weights import WeightLoader, applicable_method, fused_groups
from halfbyte.quant.on_load import Method
from halfbyte.runtime.memory import MemoryLimits, MemoryPlan, format_bytes, heads_of, plan_memory
from halfbyte.runtime.runner import Runner

logger = logging.getLogger(__name__)

QUIET_BELOW_BYTES = 128 << 20
"""A smaller model loads in less time than it takes to draw a progress bar."""


def load_runner(
    plan: LoadPlan,
    backend: Backend,
    quantize: Method | None = None,
    limits: MemoryLimits | None = None,
) -> Runner:
    """Logs the plan's notes, and refuses what cannot fit before it reads any weight."""
    limits = limits or MemoryLimits()
    memory = plan_memory(plan, backend, quantize, limits)
    for note in loading_notes(plan, memory, quantize, limits):
        logger.warning("%s", note)
    return build_runner(plan, backend, quantize, memory)


def build_runner(
    plan: LoadPlan,
    backend: Backend,
    quantize: Method | None,
    memory: MemoryPlan,
    *,
    progress: bool = True,
) -> Runner:
    """Reads the weights. A tower that turns out to be damaged is left out, with a warning."""
    vision, tower = plan.vision if memory.vision_bytes else None, None
    matrices = [*plan.matrices(), *(vision.matrices() if vision else ())]
    with _progress(sum(matrix.nbytes for matrix in matrices) if progress else 0) as advance:
        loader = WeightLoader(backend, applicable_method(plan, quantize), advance)
        decoder = _load_decoder(plan, loader)
        try:
            tower = load_tower(vision, backend, advance) if vision else None
        except CheckpointError as error:
            memory = replace(memory, vision_bytes=0, vision_problem=text_only(str(error)))
            logger.warning("%s", memory.vision_problem)
    return Runner(backend, decoder, memory, tower)


def loading_notes(
    plan: LoadPlan, memory: MemoryPlan, quantize: Method | None, limits: MemoryLimits
) -> list[str]:
    """Every way in which loading departs from what the checkpoint or the options say."""
    notes = list(plan.notes)
    if memory.vision_problem:
        notes.append(memory.vision_problem)
    if quantize and not applicable_method(plan, quantize):
        notes.append(
            f"--quantize {quantize} is ignored: the checkpoint is quantized already "
            f"({plan.quantization}), and runs as it is."
        )
    if limits.max_model_len is None and 0 < memory.max_model_len < plan.config.context:
        notes.append(
            f"The context is {memory.max_model_len:,} tokens, not the model's "
            f"{plan.config.context:,}: at {format_bytes(memory.token_bytes)} a token, that is what "
            f"fits in {format_bytes(memory.cache_bytes)} of cache."
        )
    return notes


def _load_decoder(plan: LoadPlan, loader: WeightLoader) -> Decoder:
    config, ops = plan.config, loader.ops
    heads = heads_of(config)

    def norm(vector: Vector) -> Norm:
        return Norm(ops.load_vector(vector.load()), config.norm_eps)

    def layer(index: int) -> Layer:
        stored = plan.layers[index]
        qkv, output, gate_up, down = map(loader.projection, fused_groups(stored))
        norms = None
        if stored.q_norm and stored.k_norm:
            query, key = norm(stored.q_norm), norm(stored.k_norm)
            norms = HeadNorms(query.weight, key.weight, config.norm_eps)
        return Layer(
            norm(stored.attention_norm),
            Attention(qkv, norms, heads, config.windows[index], cache_layer=index),
            output,
            norm(stored.mlp_norm),
            FeedForward(gate_up, down),
        )

    # A matrix is in memory twice while it is copied, so the largest go first, into empty memory.
    embedding, head = loader.ends(plan)
    # Two at a time, so that one's scales are decoded on one core while the other's are packed.
    with ThreadPoolExecutor(2) as pool:
        layers = tuple(pool.map(layer, range(config.layers)))
    rotary = rotary_of(config.rope, config.head_dim)
    return Decoder(embedding, layers, norm(plan.final_norm), head, rotary, heads, config.vocab_size)


@contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """A bar on stderr, if that is a terminal. It leaves no trace when it ends."""
    if total_bytes < QUIET_BELOW_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "Loading", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        console.show_cursor()  # an engine or a rank is ended by SIGKILL, and could not restore it
        task = progress.add_task("", total=total_bytes)
        yield lambda done: progress.advance(task, done)

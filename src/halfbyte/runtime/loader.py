"""From a load plan to a `Runner`."""

import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from halfbyte.backends.protocol import Backend
from halfbyte.checkpoint.plan import LoadPlan, text_only
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.quant.methods import Method
from halfbyte.runtime.adapters import Adapters, LoadedModel
from halfbyte.runtime.memory import MemoryLimits, MemoryPlan, format_bytes, plan_memory
from halfbyte.runtime.runner import Runner
from halfbyte.runtime.weights import WeightLoader, applicable_method, layer_methods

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
        loader = WeightLoader(backend, advance)
        text = _load_text(plan, loader, quantize)
        try:
            tower = [*map(loader.load, (vision.outer, *vision.layers))] if vision else None
        except CheckpointError as error:
            memory = replace(memory, vision_bytes=0, vision_problem=text_only(str(error)))
            logger.warning("%s", memory.vision_problem)
    adapters = Adapters(backend, plan, quantize, LoadedModel(text, tower))
    adapters.load(plan.adapters)
    return Runner(backend, plan.config, adapters, memory)


def loading_notes(
    plan: LoadPlan, memory: MemoryPlan, quantize: Method | None, limits: MemoryLimits
) -> list[str]:
    """Lists every way in which loading departs from the checkpoint or the options."""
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


def _load_text(plan: LoadPlan, loader: WeightLoader, method: Method | None) -> list[Loaded]:
    # A matrix is in memory twice while it is copied, so the largest go first, into empty memory.
    outer = {**loader.load_ends(plan), **loader.load(plan.outer)}
    # Two at a time, so that one's scales are decoded on one core while the other's are packed.
    with ThreadPoolExecutor(2) as pool:
        layers = list(pool.map(loader.load, plan.layers, layer_methods(plan, loader.ops, method)))
    return [outer, *layers]


@contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar on stderr, if that is a terminal. It leaves no trace when it ends."""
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

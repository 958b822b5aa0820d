"""From a checkpoint, with any adapter, to a folder of compressed-tensors W4A16."""

import logging
import random
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import gcd
from pathlib import Path
from typing import NamedTuple

from halfbyte.backends.protocol import Floats
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.plan import LoadPlan, Matrix, TensorPlan, Vector
from halfbyte.compression import calibration
from halfbyte.compression.exporter import Exporter, expected_squares
from halfbyte.compression.modules import (
    Module,
    Part,
    expert_modules,
    has_bias,
    layer_prefix,
    module_name,
    modules_of,
    plain_name,
)
from halfbyte.compression.output import ShardWriter, staged_folder
from halfbyte.compression.samples import USUAL_WINDOW, Corpus, read_corpus, tokenize
from halfbyte.compression.source import Source
from halfbyte.errors import CheckpointError, SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.startup import open_frontend
from halfbyte.options import GROUP_SIZES, Quantizing, Settings
from halfbyte.progress import job_progress
from halfbyte.runtime.planner import plan_model

logger = logging.getLogger(__name__)

_USUAL_GROUP_SIZE = 32


class Written(NamedTuple):
    nbytes: int
    group_size: int
    calibration_tokens: int


@dataclass(frozen=True)
class _Product:
    """Matrices that read one input, and are quantized together."""

    modules: Callable[[int | None], Sequence[Module]]  # takes an expert's number, if it has experts
    experts: Sequence[int | None]
    norms: Sequence[Vector]

    @property
    def inputs(self) -> int:
        return self.modules(self.experts[0])[0].shape[1]

    @property
    def size(self) -> int:
        rows = sum(module.shape[0] for module in self.modules(self.experts[0]))
        return len(self.experts) * rows * self.inputs


def quantize(settings: Settings, options: Quantizing, output: Path) -> Written:
    """Writes the folder, or raises and leaves none."""
    corpus = read_corpus(options.calibration) if options.calibration else None
    with staged_folder(output) as folder, closing(ShardWriter(folder)) as writer:
        source = Source.open(settings)
        plan = source.plan
        frontend = open_frontend(settings, plan)
        sequences = _sequences(corpus, frontend, options.calibration_tokens) if corpus else []
        layers = [dict(_products(source, index)) for index in range(len(plan.layers))]
        products = [product for layer in layers for product in layer.values()]
        group_size = _group_size(options.group_size, products)
        if tokens := sum(map(len, sequences)):
            calibration.check_memory(plan, tokens)
        for note in plan.notes:
            logger.warning("%s", note)
        if plan.quantized:
            logger.warning("It is quantized already (%s), so errors add up.", plan.quantization)

        with job_progress(sum(product.size for product in products), "weights") as advance:
            exporter = Exporter(writer, source.stored, source.dtype, group_size, advance)
            tied = _write_ends(source, exporter)
            _write_unquantized(source, exporter, layers)
            exporter.drop(_stored_modules(source.base))
            exporter.copy_the_rest()
            if sequences:
                pending = [{n: _pending(exporter, p) for n, p in each.items()} for each in layers]
                calibration.calibrate(plan, pending, sequences, settings.threads)
            for product in () if sequences else products:
                importance = expected_squares(product.norms, product.inputs)
                for expert in product.experts:
                    exporter.round(product.modules(expert), importance)
        nbytes = writer.finish()
        source.copy_other_files(folder)
        source.write_config(folder, exporter.quantization_config(source.other_parts), tied=tied)
        plan_model(
            replace(settings, model=str(folder), revision=None, adapter=None, tokenizer=None)
        )
    return Written(nbytes, group_size, tokens)


def _sequences(corpus: Corpus, frontend: Frontend, most_tokens: int) -> list[list[int]]:
    """Returns the samples' ids, or as many as fit, drawn from the whole file."""
    window = max(min(frontend.max_model_len, USUAL_WINDOW, most_tokens), 2)
    sequences = [ids for ids, _ in tokenize(corpus, frontend, window, window) if ids]
    if not sequences:
        raise SettingError(f"{corpus.name} holds no text to calibrate on.")
    if sum(map(len, sequences)) <= most_tokens:
        return sequences
    random.Random(0).shuffle(sequences)
    count = sum(total <= most_tokens for total in accumulate(map(len, sequences)))
    return sequences[: max(count, 1)]


def _products(source: Source, layer: int) -> Iterator[tuple[str, _Product]]:
    """Leaves out routers, and the small matrices that are run head by head."""
    tensors, base = source.plan.layers[layer], source.base.layers[layer]
    for name, modules in modules_of(tensors, base).items():
        if not (tensors.routes(name) or tensors.by_head(name)):
            dense: dict[int | None, Sequence[Module]] = {None: modules}
            yield name, _Product(dense.__getitem__, [None], tensors.norms(name))
    for name, stacks in tensors.grouped_products().items():
        find = partial(expert_modules, tensors, name, layer, source.names, layer_prefix(base))
        yield name, _Product(find, range(stacks[0].count), tensors.norms(name))


def _pending(exporter: Exporter, product: _Product) -> calibration.Pending:
    def multiply(x: Floats, expert: int | None) -> Floats:
        return exporter.fit(product.modules(expert), x)

    return calibration.Pending(multiply)


def _group_size(asked: int | None, products: Sequence[_Product]) -> int:
    """transformers wants one size, which divides every matrix's inputs."""
    common = gcd(*(product.inputs for product in products))
    fitting = [size for size in GROUP_SIZES if common % size == 0]
    if not fitting:
        raise CheckpointError(
            f"The widths of this model's matrices are not all multiples of {GROUP_SIZES[0]}, so "
            "they cannot be divided into groups; serve it with --quantize int4 instead."
        )
    if asked is not None and asked not in fitting:
        raise SettingError(
            f"--group-size {asked} does not divide the width of every matrix in this model; give "
            f"{' or '.join(map(str, fitting))}."
        )
    return asked or min(fitting[-1], _USUAL_GROUP_SIZE)


def _write_ends(source: Source, exporter: Exporter) -> bool:
    """Writes the embedding and the head, and says whether they are still tied."""
    plan, specs = source.plan, source.names.specs
    prefix = layer_prefix(source.base.layers[0])
    table = Module(f"{prefix}embed_tokens", [Part(specs[EMBEDDING], plan.embedding)], is_table=True)
    name = "language_model." * prefix.startswith("language_model.") + "lm_head"
    head = Module(name, [Part(specs[HEAD], plan.head)], has_bias(specs[HEAD], source.base.head))
    exporter.keep(table)
    exporter.drop([name])
    if source.base.embeddings.generation_problem:  # it has no head, and the embedding stands in
        return False
    if plan.tied and not (plan.embedding.lora or plan.head.lora or head.has_bias):
        return True
    exporter.keep(head)
    return False


def _write_unquantized(
    source: Source, exporter: Exporter, quantized: Sequence[Container[str]]
) -> None:
    """Writes the other modules and vectors that may differ from the source's tensors."""
    stored = {**source.stored, **source.adapter_tensors()}
    pairs = zip(_tensor_plans(source.plan), _tensor_plans(source.base), strict=False)
    for index, (tensors, base) in enumerate(pairs):
        in_tower = index > len(quantized)
        for name, modules in modules_of(tensors, base).items():
            if index < len(quantized) and name in quantized[index]:
                continue
            for module in modules:
                if not in_tower or any(_is_changed(matrix, source) for _, matrix in module.parts):
                    exporter.keep(module)
        for spec in tensors.specs:
            vector, own = tensors.by_role[spec.role], base.by_role[spec.role]
            if isinstance(vector, Vector) and isinstance(own, Vector) and vector.replaced:
                saved = stored[vector.name]
                if (spec.convert or spec.reorder) and saved.file.lower().endswith(".gguf"):
                    raise CheckpointError(
                        f"{saved.file} holds {saved.name} as llama.cpp converts it, and quantize "
                        "needs Hugging Face's; give the PEFT adapter that it was made from."
                    )
                exporter.keep_vector(plain_name(own.name), saved)


def _tensor_plans(plan: LoadPlan) -> list[TensorPlan]:
    tower = (plan.vision.outer, *plan.vision.layers) if plan.vision else ()
    return [*plan.layers, plan.outer, *tower]


def _is_changed(matrix: Matrix, source: Source) -> bool:
    other_bias = matrix.bias is not None and matrix.bias.name not in source.stored
    return matrix.quantized or matrix.replaced or matrix.lora is not None or other_bias


def _stored_modules(base: LoadPlan) -> Iterator[str]:
    """Yields the source's modules that hold the language model's matrices, all experts in one."""
    for matrix in base.matrices():
        block, experts, _ = module_name(matrix).partition(".experts.")
        yield block + experts.rstrip(".")

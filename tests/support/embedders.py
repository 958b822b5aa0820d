"""Writes tiny checkpoints that are laid out as published embedding models are."""

import json

from tests.support import corpus
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint


def with_pooling(folder, pooling):
    """Adds sentence-transformers' files."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


def write_embedder(folder):
    """Like Qwen3-Embedding-8B: no head, no `model.` in its names, and an end to every text."""
    import tokenizers

    config = tiny_config("qwen3")
    tensors = {name.removeprefix("model."): x for name, x in tiny_tensors(config).items()}
    del tensors["lm_head.weight"]
    write_checkpoint(folder, config, tensors)
    tokenizer = tokenizers.Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.save(file)
    return with_pooling(folder, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False})


def gguf_with(folder, pooling=None):
    """Copies a GGUF of the corpus. With `pooling`, it declares that and ends every text."""
    import gguf

    reader = gguf.GGUFReader(corpus.case("gguf-q4-k-m").path)
    folder.mkdir()
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path := folder / "model.gguf", architecture)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture", "tokenizer.ggml.add_eos")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    if pooling is not None:
        writer.add_pooling_type(pooling)
        writer.add_add_eos_token(True)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Files of tensors. A header is untrusted: whatever is wrong with it is a `CheckpointError`."""

from halfbyte.checkpoint.containers.container import Container, Tensor
from halfbyte.checkpoint.containers.detect import open_container, refuse_placeholder
from halfbyte.checkpoint.containers.gguf_parts import gguf_part_names, join_gguf_parts
from halfbyte.checkpoint.containers.source import ByteSource, FileSource

__all__ = [
    "ByteSource",
    "Container",
    "FileSource",
    "Tensor",
    "gguf_part_names",
    "join_gguf_parts",
    "open_container",
    "refuse_placeholder",
]

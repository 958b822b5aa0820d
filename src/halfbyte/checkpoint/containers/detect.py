"""Tells what a file is from its first bytes, whatever it is called."""

import re

from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.containers.gguf import read_gguf
from halfbyte.checkpoint.containers.safetensors import read_safetensors
from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.checkpoint.containers.torch_zip import read_torch_zip
from halfbyte.errors import CheckpointError

_GGML_MAGICS = (b"ggml", b"ggmf", b"ggjt", b"ggla")
_LEGACY_TORCH_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PIECE = re.compile(r"(.*\.\w+)(\.part\d+of\d+|-split-[a-z])")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", re.IGNORECASE)


def open_container(source: ByteSource) -> Container:
    """Reads a file's header, and none of its tensors."""
    name = source.name
    if piece := _PIECE.fullmatch(name):
        pieces = piece[1] + (".part*" if piece[2].startswith(".part") else "-split-*")
        raise CheckpointError(
            f"{name} is one part of a file that was cut up, and the parts must be joined. "
            f"Run `cat {pieces} > {piece[1]}` and load the result."
        )
    head = source.read(0, min(source.size, 256))
    refuse_placeholder(name, head)
    if head.startswith(b"GGUF"):
        return read_gguf(source)
    if head.startswith(b"PK\x03\x04"):
        return read_torch_zip(source)
    if head[4:9] == b"\0\0\0\0{":
        return read_safetensors(source)
    for magic in _GGML_MAGICS:
        if head[:4] in (magic, magic[::-1]):
            raise CheckpointError(
                f"{name} is in the old GGML format ({magic.decode()}), which GGUF replaced. "
                "Download a GGUF of this model."
            )
    if _LEGACY_TORCH_MAGIC in head[:32]:
        raise CheckpointError(
            f"{name} is in PyTorch's legacy pickle format, from before version 1.6. "
            "Save it again as safetensors, or with a current `torch.save`."
        )
    raise CheckpointError(
        f"{name} is not a safetensors, GGUF or PyTorch file: it starts with {head[:24]!r}. "
        "Download it again."
    )


def refuse_placeholder(name: str, first_bytes: bytes) -> None:
    """Refuses what a failed download leaves in place of any file, weights or not."""
    if first_bytes.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{name} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository, or give the model's hub id."
        )
    if _WEB_PAGE.match(first_bytes):
        raise CheckpointError(
            f"{name} is an HTML page, not the file itself. "
            "Download it from its /resolve/ address, signed in if need be, or give the hub id."
        )
    if not any(first_bytes):
        content = "starts with nothing but zeros" if first_bytes else "is empty"
        raise CheckpointError(f"{name} {content}, as after a failed download. Download it again.")

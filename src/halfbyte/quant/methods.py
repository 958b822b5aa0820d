"""The ways to quantize on load. `--help` lists them, so this imports nothing slow."""

from typing import Literal, get_args

Method = Literal["int4", "int8", "nf4"]
METHODS: tuple[Method, ...] = get_args(Method)

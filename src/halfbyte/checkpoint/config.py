"""What a checkpoint says about its model, in the same terms whatever file it came from."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple


@dataclass(frozen=True)
class LinearScaling:
    """Every frequency is divided by `factor`."""

    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Long wavelengths are divided by `factor`, short ones kept, and those between blended."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    """YaRN, with each format's defaults and corrections already resolved."""

    factor: float
    original_context: int
    magnitude: float  # multiplies cos and sin; transformers' `attention_factor`
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # round the ends of the ramp outward to whole dimensions


@dataclass(frozen=True)
class LongRopeScaling:
    """Each frequency has two divisors. A sequence longer than `original_context` takes the long
    ones at every position, and any other the short ones."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    magnitude: float  # multiplies cos and sin, at any length


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


@dataclass(frozen=True)
class Rope:
    """Frequency i is theta ** (-2i / head_dim) / divisors[i], and is then scaled."""

    theta: float
    scaling: RopeScaling | None = None
    divisors: tuple[float, ...] | None = None  # [head_dim / 2]: GGUF's rope_freqs
    span: int | None = None  # only so many of a head's elements turn; `spread_span` orders them
    still: int = 0  # so many of the slowest pairs do not turn, though they count in the exponents
    sections: tuple[
        int, ...
    ] = ()  # M-RoPE: how many pairs follow an image's time, rows and columns


class QueryScaling(NamedTuple):
    """Queries at position p are multiplied by 1 + beta * ln(1 + p // length), as in Llama 4."""

    beta: float
    length: int


@dataclass(frozen=True)
class AttentionConfig:
    """One layer's attention, which also decides what the layer keeps in the cache."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None  # None sees everything
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    keys_from: int | None = None  # an earlier layer, whose keys and values it reads
    recurrent: bool = False  # it has a state, and no keys; `heads` counts its value heads
    query_scaling: QueryScaling | None = None
    latent: int = 0  # so many of the one key's elements are also the value; only the rest rotate
    value_dim: int | None = None  # of a recurrent layer, if not `head_dim`, which is its keys'
    taps: int = 1  # how many tokens a recurrent layer's convolution sees
    both_ways: bool = False  # an image's tokens see its later ones too

    @property
    def state_values(self) -> int:
        """The float32 numbers in a state: a matrix a head, and the convolution's last inputs."""
        values = self.heads * (self.value_dim or self.head_dim)
        tail = (self.taps - 1) * (2 * self.kv_heads * self.head_dim + values)
        return values * self.head_dim + tail if self.recurrent else 0


@dataclass(frozen=True)
class MixtureConfig:
    """A mixture of experts, of which a router picks `top` for each token."""

    experts: int
    top: int
    width: int  # of one expert
    layers: tuple[int, ...]  # those that have experts; the others have a plain feed-forward network
    renormalize: bool = True  # the picked experts' weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    shared_width: int = 0  # of the expert that every token takes, if there is one
    shared_gate: bool = False  # a sigmoid weighs the shared expert


@dataclass(frozen=True)
class ModelConfig:
    """What every family's config has. Each family's subclass adds its own fields."""

    architecture: str  # the file's own word, such as its `model_type`
    vocab_size: int  # 0 if the file does not say; in a plan, the rows of the embedding and the head
    hidden_size: int
    intermediate_size: int  # of the widest feed-forward network
    norm_eps: float
    context: int  # the longest sequence that the model may be given
    attention: tuple[AttentionConfig, ...]  # one for each layer
    context_limit: int | None = field(default=None, kw_only=True)  # no override may pass it
    mixture: MixtureConfig | None = field(default=None, kw_only=True)
    mtp: bool = field(default=False, kw_only=True)  # the last of `attention` is an MTP head's

    @property
    def layers(self) -> int:
        return len(self.attention) - self.mtp

    @property
    def state_values(self) -> list[int]:
        """The sizes of a state's parts: each recurrent layer's, and an MTP head's hidden state."""
        recurrent = [layer.state_values for layer in self.attention if layer.recurrent]
        return recurrent + [self.hidden_size] * self.mtp

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.window for layer in self.attention)

    @property
    def short_context(self) -> int | None:
        """The longest sequence that takes LongRoPE's short factors, if the model has any."""
        scalings = (layer.rope.scaling for layer in self.attention)
        return next((s.original_context for s in scalings if isinstance(s, LongRopeScaling)), None)


class Markers(NamedTuple):
    """The tokens that stand for an image, as a tokenizer spells them. A family may lack any."""

    image: str  # it takes a row of the features
    start: str = ""
    end: str = ""
    row_break: str = ""
    template_writes: tuple[str, ...] = ("image",)  # the fields that a chat template writes
    gap: str = ""  # text that goes before and after the image


BILINEAR, BICUBIC = 2, 3
"""Pillow's numbers for its filters, which processor files use too."""


@dataclass(frozen=True)
class ImageConfig:
    """How a picture becomes pixels and tokens: as for Mistral, unless a tower subclasses it."""

    markers: ClassVar[Markers] = Markers("[IMG]", end="[IMG_END]", row_break="[IMG_BREAK]")

    patch_size: int
    merge_size: int  # a token stands for this many patches each way
    longest_side: int  # in pixels, before sides are rounded up to whole tokens
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)  # of red, green and blue
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    image_id: int | None = None  # as the configs have them; the tokenizer may know better
    break_id: int | None = None
    end_id: int | None = None
    start_id: int | None = None
    resample: int = BICUBIC
    as_mistral_common: bool = False  # or else as transformers

    @property
    def token_side(self) -> int:
        """In pixels. The tower takes images whose sides are multiples of it."""
        return self.patch_size * self.merge_size

    @property
    def most_tokens(self) -> int:
        """The rows of the largest image's features."""
        side = -(-self.longest_side // self.token_side)
        return side * side

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tokens for a picture of this size."""
        ratio = max(max(width, height) / self.longest_side, 1)
        whole = round if self.as_mistral_common else math.floor
        columns, rows = (
            math.ceil(max(whole(side / ratio), 1) / self.token_side) for side in (width, height)
        )
        return columns, rows


@dataclass(frozen=True)
class TowerConfig:
    """What every vision tower's config has. Each tower's subclass adds its own fields."""

    image: ImageConfig
    hidden_size: int
    used_layers: int  # any stored layers after these are checked, and never loaded


@dataclass(frozen=True)
class GenerationDefaults:
    """The checkpoint's own sampling settings; None where it has no opinion."""

    temperature: float | None = None  # 0 where the file says `do_sample: false`
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    typical_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None  # counts the prompt, and so does `max_length`
    max_length: int | None = None
    stop_strings: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    no_repeat_ngram_size: int | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()  # never an output's first
    bad_words_ids: tuple[tuple[int, ...], ...] = ()

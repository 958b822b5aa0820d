"""Everything that a checkpoint says about text: its tokenizer, chat format and end tokens."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from halfbyte.checkpoint.config import ImageConfig
from halfbyte.checkpoint.embeddings import EmbeddingConfig
from halfbyte.checkpoint.plan import LoadPlan, TokenizerSource
from halfbyte.errors import SettingError
from halfbyte.images.layout import ImageLayout, TextOnly, find_layout
from halfbyte.text.chat.format import ChatFormat, ChatOptions, NoChat
from halfbyte.text.chat.sources import Templates, choose_template, find_templates, wrapping_of
from halfbyte.text.files import TokenizerConfig
from halfbyte.text.harmony import END_OF_MESSAGE
from halfbyte.text.new_tokens import refuse_unnamed_tokens
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tokenizers.loading import (
    load_tokenizer,
    mistral_file,
    mistral_version,
    with_files_beside_gguf,
)

logger = logging.getLogger(__name__)

# These end an answer wherever a vocabulary has them, though configs often forget to say so.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),  # Gemma's
    *("<|return|>", "<|call|>"),  # gpt-oss's
)
_NO_OPTIONS = ChatOptions()


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    chat: ChatFormat
    stop_ids: frozenset[int]
    """The tokens that end a text or a turn."""
    images: ImageLayout | TextOnly
    embeddings: EmbeddingConfig = field(default_factory=EmbeddingConfig)


def load_codec(
    plan: LoadPlan,
    chat_template: str | None = None,
    *,
    reasoning_parser: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Codec:
    """Loads a checkpoint's codec. `chat_template` is Jinja text, a file or a template's name."""
    rows = plan.embedding.shape[0]
    codec = read_codec(
        plan.tokenizer,
        chat_template,
        options=ChatOptions(reasoning_parser, template_kwargs or {}, rows),
        bos_id=plan.bos_id,
        eos_ids=plan.eos_ids,
        images=plan.vision.image if plan.vision else None,
    )
    refuse_unnamed_tokens(plan, codec.tokenizer.size)
    if plan.vision_problem:
        codec = replace(codec, images=TextOnly(plan.vision_problem))
    if codec.tokenizer.size > rows:
        logger.warning(
            "The tokenizer has %d tokens but the model has %d embedding rows; a prompt that holds "
            "one of the rest, such as %r, will be refused.",
            codec.tokenizer.size,
            rows,
            codec.tokenizer.token_text(codec.tokenizer.size - 1),
        )
    return replace(codec, embeddings=plan.embeddings)


def read_codec(
    source: TokenizerSource,
    chat_template: str | None = None,
    *,
    options: ChatOptions = _NO_OPTIONS,
    bos_id: int | None = None,
    eos_ids: Iterable[int] = (),
    images: ImageConfig | None = None,
) -> Codec:
    """Reads a codec from files. `bos_id`, `eos_ids` and `images` come from the model's config."""
    config = TokenizerConfig.read(source.files)
    templates = find_templates(source, config)
    if chat_template:
        templates = choose_template(chat_template, templates)
    own_template = _is_own(templates, mistral_file({**source.beside_gguf, **source.files}))
    if not own_template:
        source = with_files_beside_gguf(source)
    tokenizer = load_tokenizer(source, config, own_template=own_template)

    tokenizer.truncates_left = config.settings.get("truncation_side") == "left"
    eos_ids = list(eos_ids)
    if tokenizer.bos_id is None and bos_id in tokenizer.special_ids:
        tokenizer.bos_id = bos_id
    if tokenizer.eos_id is None:
        tokenizer.eos_id = next(iter(eos_ids), tokenizer.added.get("</s>"))

    chat: ChatFormat
    mistral = mistral_file(source.files)
    first_version = next(
        (path for name, path in source.files.items() if name.endswith(".model.v1")), None
    )
    # Version 1 has no control tokens and no tools, so any template is better.
    native = mistral or (None if templates.by_name else first_version)
    if native and not own_template and not chat_template:
        from halfbyte.text.chat.mistral import MistralFormat

        chat = MistralFormat(tokenizer, options, native)
    else:
        chat = _template_format(tokenizer, options, config, templates, given=bool(chat_template))

    ends = [*eos_ids, tokenizer.eos_id, chat.end_of_turn_id()]
    ends += [
        tokenizer.controls.get(text) for text in (*_ENDINGS, config.named.get("eos_token", ""))
    ]
    ends += [(source.gguf or {}).get(f"tokenizer.ggml.{role}_token_id") for role in ("eot", "eom")]
    stop_ids = frozenset(end for end in ends if isinstance(end, int))
    if chat.has_channels:  # whatever the files say, an answer goes on after its thought
        stop_ids -= {tokenizer.added.get(END_OF_MESSAGE)}
    layout: ImageLayout | TextOnly = TextOnly()
    if images:
        layout = find_layout(
            images, tokenizer.controls, options.rows, tokenizer.max_image_size, bool(mistral)
        )
    return Codec(tokenizer, chat, stop_ids, layout)


def _is_own(templates: Templates, mistral: Path | None) -> bool:
    """Says whether the templates are a fine-tune's own, although it kept Mistral's files."""
    sources = templates.by_name.values()
    if any("[INST]" not in source for source in sources):
        return True
    if not (sources and mistral):
        return False
    from halfbyte.text.chat.likeness import renders_as_mistral

    version, spaced = mistral_version(mistral), mistral.suffix != ".json"
    # That file is an image processor's, which quantizers often copy from Pixtral.
    borrowed = templates.origin == "chat_template.json"
    return not all(
        renders_as_mistral(source, version, spaced=spaced, borrowed=borrowed) for source in sources
    )


def _template_format(
    tokenizer: Tokenizer,
    options: ChatOptions,
    config: TokenizerConfig,
    templates: Templates,
    *,
    given: bool,
) -> ChatFormat:
    if not templates.by_name:
        return NoChat(tokenizer, options, "has no chat template")
    if templates.default is None:
        names = ", ".join(templates.by_name)
        return NoChat(
            tokenizer, options, f"has several chat templates ({names}) and no default one"
        )

    from jinja2 import TemplateSyntaxError

    from halfbyte.text.chat.template import TemplateFormat

    roles = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    named = {role: tokenizer.token_text(t) for role, t in roles.items() if t is not None}
    if wrapping := next(filter(None, map(wrapping_of, templates.by_name.values())), None):
        fault = (
            f"is wrapped in {wrapping} ({templates.origin}), which would go into every prompt; "
            "keep only the Jinja inside"
        )
    else:
        try:
            return TemplateFormat(tokenizer, options, {**named, **config.named}, templates)
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
            fault = f"is not valid Jinja ({templates.origin}, {line}{str(error).splitlines()[0]})"
    if given:
        raise SettingError(f"The chat template {fault}.")
    logger.warning("The chat template %s. Only plain prompts will work.", fault)
    return NoChat(tokenizer, options, f"has a chat template that {fault}")

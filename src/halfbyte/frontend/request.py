"""What a caller asks of a model, whichever protocol or command the caller speaks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.engine.messages import Beams
from halfbyte.sampling import Sampling
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.infill import Infill
from halfbyte.text.line_limits import LineLimits

Prompt = str | Sequence[int] | Conversation | Infill | EncodedPrompt


@dataclass(frozen=True)
class Request:
    """Prompts to answer in one way. The fields after `sampling` are those that it does not offer.

    Attributes:
        choices: The number of outputs for each prompt, which differ even under one seed. Only the
            first has the prompt's scores.
        embeds: Nothing is generated, and each prompt's `Choice` gets its pooled hidden states.
        dimensions: How many of their elements the caller will keep, which is only checked.
        add_special_tokens: A text gets the model's BOS token, unless it starts with it.
        max_tokens_must_fit: Otherwise the output just ends with the context.
        truncate: Only this many of each prompt's last tokens are kept, or its first if it `embeds`.
        cache_salt: Only requests with equal salts share cached prefixes and drafts.
        prediction: Text that the output may be like. It serves as a draft, and changes no answer.
        grammars: Whether the output may be constrained. An operator can forbid it.
        defaults: These replace the checkpoint's generation config.
        greedy_by_default: With no temperature from `sampling` or the checkpoint, decoding is greedy
            unless a seed or a filter is set. Otherwise that temperature is 1.
        top_p_first: Top-p measures the whole distribution, rather than what top-k leaves.
        share_penalty: TGI's frequency penalty, times a token's share of the prompt and the output.
        banned_ids: These tokens are never chosen.
        no_repeat_ngram: No run of this many tokens is written twice, unless it holds one of
            `repeatable_ids`. 0 is off.
        beams: The likeliest outputs are searched for, and come in `End.hypotheses`.
        line_limits: These end the output too, as its length does.
        keep_stop_text: The stop string or stop token stays in the text.
        processed_logprobs: Scores are taken after penalties and filters, as TGI takes them.
    """

    prompts: Sequence[Prompt]
    sampling: Sampling = field(default_factory=Sampling)
    choices: int = 1
    embeds: bool = False
    dimensions: int | None = None

    add_special_tokens: bool = True
    truncate: int | None = None
    max_tokens_must_fit: bool = True
    cache_salt: str | None = None
    prediction: str = ""
    grammars: bool = True

    defaults: GenerationDefaults | None = None
    greedy_by_default: bool = False
    top_p_first: bool = False
    share_penalty: float = 0.0
    banned_ids: frozenset[int] = frozenset()
    no_repeat_ngram: int = 0
    repeatable_ids: frozenset[int] = frozenset()
    beams: Beams | None = None

    line_limits: LineLimits | None = None
    keep_stop_text: bool = False
    processed_logprobs: bool = False

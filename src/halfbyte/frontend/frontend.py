"""Checks a request, fills in its defaults and tokenizes it, so that the engine can trust it."""

import copy
import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn, Self, TypeVar

from halfbyte.backends.sampling import Draw
from halfbyte.checkpoint.config import GenerationDefaults
from halfbyte.engine import grammar
from halfbyte.engine.messages import Capacity, EngineRequest, Grammar, Penalties
from halfbyte.errors import ContextLengthError, RequestError, naming_prompt
from halfbyte.frontend.embeddings import check_embedding, ids_to_embed
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.frontend.huge_prompts import refuse_if_huge
from halfbyte.frontend.output_grammar import output_grammar
from halfbyte.frontend.request import Prompt, Request
from halfbyte.images.layout import TextOnly
from halfbyte.images.policy import MediaPolicy
from halfbyte.images.reader import ImageReader, without_start
from halfbyte.sampling import STRUCTURES, Sampling, token_ids
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.codec import Codec
from halfbyte.text.infill import Infill, InfillFormat

T = TypeVar("T")

# Past these, nothing changes but the risk of overflow in float32.
_COLDEST_TEMPERATURE = 1e-5
_STRONGEST_BIAS = 1e9
# The engine searches a prediction at many steps, for each choice, so only its start is used.
_PREDICTION_TOKENS, _CHARACTERS_A_TOKEN = 32_768, 8


class AdapterText(NamedTuple):
    """The text side of an adapter, which may have its own tokenizer, template and defaults."""

    number: int  # by which the engine knows it
    source: str  # its hub id or path
    codec: Codec
    defaults: GenerationDefaults
    vocab_size: int


class Frontend:
    """The text side of a model. It needs no weights, and any thread may call it."""

    capacity: Capacity  # set by `set_capacity`

    def __init__(
        self,
        codec: Codec,
        defaults: GenerationDefaults,
        vocab_size: int,
        max_model_len: int,
        seed: int | None = None,
        hidden_size: int = 0,
    ) -> None:
        self._read_as(codec, defaults, vocab_size)
        self.adapters: dict[str, AdapterText] = {}  # by name
        self.adapter = 0  # the number of the one that its requests go to
        self.max_model_len = max_model_len  # lowered to the engine's, once that is known
        self.hidden_size = hidden_size
        self.media = MediaPolicy()
        self._request_ids = itertools.count()
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)

    def _read_as(self, codec: Codec, defaults: GenerationDefaults, vocab_size: int) -> None:
        self.codec = codec
        self.tokenizer = codec.tokenizer
        self.chat = codec.chat
        self.defaults = defaults
        self.vocab_size = vocab_size
        self._images = codec.images
        self._infill = InfillFormat(codec.tokenizer)

    def for_adapter(self, name: object) -> Self:
        """Returns the frontend whose requests go to the named adapter, or this one for None."""
        if name is None:
            return self
        if not isinstance(name, str) or (adapter := self.adapters.get(name)) is None:
            known = ", ".join(map(repr, self.adapters)) or "none, since `adapters` named none"
            raise RequestError(f"There is no adapter {name!r}; this model has {known}.")
        adapted = copy.copy(self)  # it shares the series of requests' ids and of seeds
        adapted._read_as(adapter.codec, adapter.defaults, adapter.vocab_size)
        adapted.adapter, adapted.adapters = adapter.number, {}
        adapted.set_capacity(self.capacity)
        return adapted

    def set_capacity(self, capacity: Capacity) -> None:
        """Adopts the limits of the engine, which are known once it has started."""
        self.capacity = capacity
        self.max_model_len = capacity.max_model_len
        if not isinstance(self._images, TextOnly) and not capacity.sees_images:
            self._images = TextOnly(capacity.vision_problem or TextOnly.why)

    @property
    def takes_images(self) -> bool:
        return not isinstance(self._images, TextOnly) and self.media.max_images > 0

    def encode(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool = True,
        any_length: bool = False,
        pixels: bool = True,
    ) -> EncodedPrompt:
        """Tokenizes a text, a conversation or a gap. Token ids are used as they are.

        Without `any_length`, a huge text is refused unread. Without `pixels`, images only add ids.
        """
        if isinstance(prompt, EncodedPrompt):
            return prompt
        if not isinstance(prompt, str | Conversation | Infill):
            return EncodedPrompt(list(token_ids("the prompt", prompt)))
        if not any_length:
            refuse_if_huge(prompt, self.tokenizer, self.max_model_len)
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            return EncodedPrompt(ids)
        if isinstance(prompt, Infill):
            return EncodedPrompt(self._infill.encode(prompt))
        max_tokens = None if any_length else self.max_model_len
        return self.chat.encode(prompt, ImageReader(self._images, self.media, max_tokens, pixels))

    def check_prompt(self, ids: Sequence[int]) -> None:
        if not ids:
            raise RequestError("The prompt is empty; give at least one token to continue from.")
        if len(ids) > self.max_model_len:
            raise ContextLengthError(len(ids), self.max_model_len)
        self.tokenizer.check_ids(ids, self.vocab_size)

    def prepare(self, request: Request) -> Generation:
        """Returns a generation that is ready to run, or raises `RequestError`."""
        if request.embeds:
            return self._prepare_embeddings(request)
        self.check_head()
        defaults = request.defaults or self.defaults
        request = _with_text_defaults(request, defaults)
        shared = self._shared_part(request, defaults)  # once, because its parts can be large
        choices: list[Choice] = []
        for given in request.prompts:
            prompt = self.encode(
                given,
                add_special_tokens=request.add_special_tokens,
                any_length=request.truncate is not None,
            )
            prompted = self._with_prompt(shared, prompt, request, defaults)
            for number in range(request.choices):
                draw = self._draw(request, defaults, number)
                id_ = next(self._request_ids)
                group = choices[0].engine_request.id if choices else id_
                one = replace(prompted, id=id_, group=group, draw=draw)
                choices.append(Choice(len(choices), request, prompt, one, self.tokenizer))
                prompted = replace(prompted, prompt_logprobs=None)
        return Generation(choices)

    def check_head(self) -> None:
        """Refuses a model that has no logits to give."""
        if problem := self.codec.embeddings.generation_problem:
            raise RequestError(problem)

    def _prepare_embeddings(self, request: Request) -> Generation:
        check_embedding(self, request.dimensions)
        choices: list[Choice] = []
        for index, given in enumerate(request.prompts):
            try:
                self.check_prompt(ids := ids_to_embed(self, given, request))
            except RequestError as error:
                raise naming_prompt(error, index, len(request.prompts)) from None
            id_ = next(self._request_ids)
            one = EngineRequest(
                id_,
                tuple(ids),
                max_tokens=0,
                cache_salt=request.cache_salt,
                group=choices[0].engine_request.id if choices else id_,
                adapter=self.adapter,
                pooling=self.codec.embeddings.pooling,
            )
            choices.append(Choice(index, request, EncodedPrompt(ids), one, self.tokenizer))
        return Generation(choices)

    def _shared_part(self, request: Request, defaults: GenerationDefaults) -> EngineRequest:
        """Returns the part of the engine's requests that is alike for every prompt and choice."""
        sampling = request.sampling
        self._check_named_ids(sampling)
        if not request.grammars and any(getattr(sampling, name) is not None for name in STRUCTURES):
            _refuse_grammar()
        end_ids = frozenset() if sampling.ignore_eos else self.codec.stop_ids
        if not sampling.ignore_eos and any(isinstance(one, Infill) for one in request.prompts):
            end_ids |= self._infill.end_ids
        return EngineRequest(
            id=-1,
            prompt=(),
            max_tokens=0,
            penalties=Penalties(
                repetition=sampling.repetition_penalty or defaults.repetition_penalty or 1.0,
                presence=_first(sampling.presence_penalty, defaults.presence_penalty or 0.0),
                frequency=_first(sampling.frequency_penalty, defaults.frequency_penalty or 0.0),
                share=request.share_penalty,
            ),
            logit_bias=tuple(
                (token, -math.inf if bias < -_STRONGEST_BIAS else min(bias, _STRONGEST_BIAS))
                for token, bias in (sampling.logit_bias or {}).items()
            ),
            allowed_ids=tuple(set(sampling.allowed_token_ids or ())) or None,
            banned=self._spell(sampling.bad_words)
            + tuple((token,) for token in request.banned_ids)
            + self._default_bans(defaults),
            banned_first=tuple(t for t in defaults.begin_suppress_tokens if t < self.vocab_size),
            bans_read_prompt=bool(defaults.no_repeat_ngram_size or defaults.bad_words_ids),
            grammar=_grammar(sampling, request.cache_salt),
            stop_ids=frozenset(
                token for token in (*end_ids, *sampling.stop_token_ids) if token < self.vocab_size
            ),
            prompt_logprobs=self._at_most_all(sampling.prompt_logprobs),
            cache_salt=request.cache_salt,
            no_repeat_ngram=request.no_repeat_ngram or defaults.no_repeat_ngram_size or 0,
            repeatable_ids=request.repeatable_ids,
            beams=request.beams,
            adapter=self.adapter,
            prediction=self._prediction(request.prediction),
        )

    def _prediction(self, text: str) -> tuple[int, ...]:
        if not text:
            return ()
        most = min(self.max_model_len, _PREDICTION_TOKENS)
        ids = self.tokenizer.encode(text[: most * _CHARACTERS_A_TOKEN], add_special_tokens=False)
        return tuple(token for token in ids[:most] if token < self.vocab_size)

    def _with_prompt(
        self,
        shared: EngineRequest,
        prompt: EncodedPrompt,
        request: Request,
        defaults: GenerationDefaults,
    ) -> EngineRequest:
        sampling = request.sampling
        ids = prompt.token_ids[-request.truncate :] if request.truncate else prompt.token_ids
        self.check_prompt(ids)
        max_tokens = self._max_tokens(len(ids), request, defaults)
        least = max(defaults.min_new_tokens or 0, (defaults.min_length or 0) - len(ids))
        min_tokens = _first(sampling.min_tokens, min(least, max_tokens))
        check = partial(
            grammar.from_lark_or_gbnf, field="The tools' parameters", salt=request.cache_salt
        )
        source = output_grammar(
            prompt,
            sampling,
            shared.grammar,
            check if request.grammars else _refuse_grammar,
            self._special_stops(sampling),
        )
        if source and sampling.ignore_eos:
            raise RequestError(
                "tool_choice or a strict tool constrains the output, which then can't go on under "
                "ignore_eos; give only one of the two."
            )
        if source and not any(token < self.vocab_size for token in self.codec.stop_ids):
            raise RequestError("Structured output needs an end-of-text token; this model has none.")
        images = without_start(prompt.images, len(prompt.token_ids) - len(ids))
        return replace(
            shared,
            prompt=tuple(ids),
            images=images,
            first_thought=prompt.thinking.first_in(ids) if prompt.thinking else None,
            min_tokens=min_tokens,
            max_tokens=max_tokens,
            grammar=source,
            banned=shared.banned + tuple((token,) for token in prompt.banned_ids),
        )

    def _special_stops(self, sampling: Sampling) -> list[int]:
        special = self.tokenizer.special_ids.intersection(sampling.stop_token_ids)
        special = special.union(*map(self.tokenizer.specials_in, sampling.stop))
        return sorted(token for token in special if token < self.vocab_size)

    @property
    def _id_limit(self) -> int:
        """One more than the highest id to draw. Rows past the tokenizer's last are padding."""
        return min(self.vocab_size, self.tokenizer.size)

    def _check_named_ids(self, sampling: Sampling) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            if (highest := max(getattr(sampling, name) or [0])) >= self._id_limit:
                raise RequestError(
                    f"{name} holds the id {highest}, but this model's ids are 0 to "
                    f"{self._id_limit - 1}; remove it."
                )

    def _max_tokens(
        self, prompt_tokens: int, request: Request, defaults: GenerationDefaults
    ) -> int:
        room, asked = self.max_model_len - prompt_tokens, request.sampling.max_tokens
        fewest = request.sampling.min_tokens or 1
        if asked and not request.max_tokens_must_fit:
            asked = max(min(asked, room), fewest)
        least = _first(asked, fewest)
        if least > room:
            fewer = f" or ask for at most {room}" if room > 0 else ""
            remedy = f"that leaves no room for {least} of output, so shorten the prompt{fewer}"
            raise ContextLengthError(prompt_tokens, self.max_model_len, remedy)
        left_of_max_length = max((defaults.max_length or 0) - prompt_tokens, 0)
        default = min(defaults.max_new_tokens or left_of_max_length or room, room)
        return _first(asked, max(default, least))

    def _draw(self, request: Request, defaults: GenerationDefaults, choice: int) -> Draw:
        sampling = request.sampling
        hints = sampling.seed, sampling.top_k, sampling.top_p, sampling.min_p, sampling.typical_p
        greedy = request.greedy_by_default and all(hint is None for hint in hints)
        temperature = _first(sampling.temperature, _first(defaults.temperature, float(not greedy)))
        top_k = _first(sampling.top_k, defaults.top_k or 0)
        # An invented seed is reported to clients, whose numbers may be doubles.
        seed = self._seeds.getrandbits(52) if sampling.seed is None else sampling.seed
        return Draw(
            temperature=temperature and max(temperature, _COLDEST_TEMPERATURE),
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=sampling.top_p or defaults.top_p or 1.0,
            top_p_first=request.top_p_first,
            min_p=_first(sampling.min_p, defaults.min_p or 0.0),
            typical_p=sampling.typical_p or defaults.typical_p or 1.0,
            seed=(seed + choice) % 2**64,
            id_limit=self._id_limit,
            logprobs=self._at_most_all(sampling.logprobs),
            processed_logprobs=request.processed_logprobs,
        )

    def _at_most_all(self, alternatives: int | None) -> int | None:
        return alternatives and min(alternatives, self._id_limit)

    def _default_bans(self, defaults: GenerationDefaults) -> tuple[tuple[int, ...], ...]:
        ends = {(token,) for token in self.codec.stop_ids}  # transformers takes none as a bad word
        runs = [run for run in defaults.bad_words_ids if run not in ends]
        runs += [(token,) for token in defaults.suppress_tokens]
        return tuple(run for run in runs if max(run) < self.vocab_size)

    def _spell(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        bare = [word.lstrip(" ") or word for word in words]
        runs = [
            self.tokenizer.encode_fragment(space + word) for word in bare for space in ("", " ")
        ]
        runs += [[self.tokenizer.added[word]] for word in bare if word in self.tokenizer.added]
        return tuple({tuple(run) for run in runs if run and max(run) < self.vocab_size})


def _with_text_defaults(request: Request, defaults: GenerationDefaults) -> Request:
    """Applies the defaults that act on the output's text, which the engine never sees."""
    sampling = request.sampling
    if defaults.stop_strings and not sampling.ignore_eos:  # they end a turn, as end tokens do
        sampling = replace(sampling, stop=(*sampling.stop, *defaults.stop_strings))
    if sampling.skip_special_tokens is None and not defaults.skip_special_tokens:
        sampling = replace(sampling, skip_special_tokens=False)
    return replace(request, sampling=sampling)


def _refuse_grammar(*_: object) -> NoReturn:
    raise RequestError(
        "This server runs with --disable-grammar-support, so it enforces no format, grammar, "
        "strict tool or tool_choice that forces a call; leave that out."
    )


def _grammar(sampling: Sampling, salt: str | None) -> Grammar | None:
    if isinstance(sampling.json_schema, Mapping):
        return grammar.from_json_schema(sampling.json_schema, salt=salt)
    if sampling.regex is not None:
        return grammar.from_regex(sampling.regex, salt=salt)
    if sampling.choice is not None:
        return grammar.from_choice(tuple(sampling.choice), salt=salt)
    if sampling.grammar is not None:
        return grammar.from_lark_or_gbnf(sampling.grammar, salt=salt)
    return None


def _first(value: T | None, otherwise: T) -> T:
    return otherwise if value is None else value

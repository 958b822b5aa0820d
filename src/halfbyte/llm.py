"""The Python interface: text in, text out."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import CacheType, Precision
from halfbyte.errors import RequestError, naming_prompt
from halfbyte.frontend.events import FinishReason, Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.frontend.interrupts import interruptible
from halfbyte.frontend.local import LocalEngine, start_locally
from halfbyte.frontend.request import Request
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import Settings, parse_size
from halfbyte.quant.methods import Method
from halfbyte.sampling import Sampling, token_ids
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages


@dataclass(frozen=True)
class Completion:
    """One prompt's output.

    Attributes:
        text: All that the model wrote, without special tokens or the stop string.
        token_ids: Every token that was generated, the one that ended the output included.
        logprobs: One for each of `token_ids`, from the model's own distribution, before
            temperature and penalties. None unless `Sampling.logprobs` is set.
        finish_reason: "stop" for an end token or a stop string, "length" for a limit.
        top_logprobs: For each of `token_ids`, the likeliest ids and their log-probabilities.
        prompt_logprobs: One for each token of the prompt, the first being None. None unless
            `Sampling.prompt_logprobs` is set.
        prompt_top_logprobs: Like `top_logprobs`, for the prompt.
        cached_tokens: How much of the prompt was found in the cache.
        reasoning: The thought that came before the answer in a chat, or None if there was none.
        content: The answer alone.
        drafted, accepted: How many tokens were guessed in advance, and how many of them rightly.
            They depend on the machine's timing; the output does not.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)
    reasoning: str | None = field(default=None, repr=False)
    content: str = field(default="", repr=False)
    drafted: int = field(default=0, repr=False, compare=False)
    accepted: int = field(default=0, repr=False, compare=False)


class LLM:
    """A model, loaded into this process. Threads may share it; their requests are batched.

    Args:
        model: A Hugging Face hub id, a folder, or a .gguf or .pt file.
        revision: A branch, tag or commit of the hub repository.
        adapter: A LoRA adapter's folder or hub id. "none" ignores one that lies beside the weights.
        quantize: "int4", "int8" or "nf4", to quantize an unquantized checkpoint as it loads.
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if one can be used.
        precision: "fast", or "exact" for float32 throughout.
        threads: By default, as many as this process may use.
        tensor_parallel_size: How many GPUs, or processes on the CPU, share the model.
        max_model_len: The most tokens in a prompt and its output. By default the model's own
            context, or as much of it as fits.
        max_num_seqs: The most requests that run at once; others wait.
        max_num_batched_tokens: The most tokens computed in one step.
        draft: Where speculative decoding gets its guesses, which change no output: "auto", "off",
            "lookup", or the hub id or path of a smaller model with the same tokenizer.
        kv_cache_memory: The cache's size, as bytes or like "2GiB". By default, what is free.
        kv_cache_dtype: "auto", or "int8" for keys and values in 8 bits, in half the memory.
        chat_template: A Jinja template or its file, in place of the checkpoint's.
        default_chat_template_kwargs: Variables for the template, like {"enable_thinking": False}.
        reasoning_parser: "none" leaves a model's thought in its answer.
        tokenizer: A folder or hub id whose tokenizer replaces the model's own.
        generation_config: Where defaults for `Sampling` come from: "auto" for the checkpoint,
            "none", or another folder or hub id.
        override_generation_config: Defaults to change, like {"temperature": 0.2}. None unsets one.
        hf_overrides: Entries to lay over config.json.
        ignore_config_keys: Keys of the checkpoint's config that halfbyte does not know, and that
            you know to be harmless.
        allowed_media_domains: The hosts that images may be fetched from, by default none. "*"
            is any host at a public address.
        allowed_local_media_path: The folder whose files a string in a message may name as an
            image. By default there is none; a `Path` may name any file.

    Raises:
        CheckpointError: The model cannot be found, read or run.
        ValueError: An option cannot work.
    """

    @interruptible
    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        quantize: Method | None = None,
        device: str = "auto",
        precision: Precision = "fast",
        threads: int | None = None,
        tensor_parallel_size: int = 1,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        *,
        draft: str | os.PathLike[str] = "auto",
        kv_cache_memory: int | str | None = None,
        kv_cache_dtype: CacheType = "auto",
        chat_template: str | os.PathLike[str] | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_parser: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        generation_config: str | os.PathLike[str] = "auto",
        override_generation_config: Mapping[str, Any] | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        ignore_config_keys: Sequence[str] = (),
        allowed_media_domains: str | Iterable[str] | None = None,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
    ) -> None:
        domains, folder = allowed_media_domains or (), allowed_local_media_path
        media = MediaPolicy(
            domains=(domains,) if isinstance(domains, str) else tuple(domains),
            folder=Path(folder).expanduser().absolute() if folder else None,
        )
        settings = Settings(
            model=os.fspath(model),
            revision=revision,
            adapter=None if adapter is None else os.fspath(adapter),
            quantize=quantize,
            device=device,
            precision=precision,
            draft=os.fspath(draft) if isinstance(draft, os.PathLike) else draft,
            threads=threads,
            tensor_parallel_size=tensor_parallel_size,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_memory=None if kv_cache_memory is None else parse_size(kv_cache_memory),
            kv_cache_dtype=kv_cache_dtype,
            chat_template=None if chat_template is None else os.fspath(chat_template),
            default_chat_template_kwargs=default_chat_template_kwargs,
            reasoning_parser=reasoning_parser,
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            generation_config=os.fspath(generation_config),
            override_generation_config=override_generation_config,
            hf_overrides=hf_overrides,
            ignore_config_keys=ignore_config_keys,
        )
        self._frontend, self._local = start_locally(settings)
        weakref.finalize(self, _close_if_own, self._local, os.getpid())
        self._frontend.media = media

    @interruptible
    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        sampling: Sampling | Sequence[Sampling] | None = None,
    ) -> list[Completion]:
        """Continues all the prompts together, and returns their completions in the same order.

        `sampling` may be a list, with one for each prompt. A lone prompt counts as a list of one.
        Every prompt is checked before any is computed.
        """
        batch = _as_batch(prompts)
        samplings = sampling if isinstance(sampling, list | tuple) else [sampling] * len(batch)
        if len(samplings) != len(batch):
            raise RequestError(
                f"There are {len(batch)} prompts but {len(samplings)} Sampling objects; "
                "give one for each prompt, or one for all."
            )
        generations = []
        encoded = dict[int, EncodedPrompt]()  # so that a repeated prompt's images are read once
        for index, (prompt, one) in enumerate(zip(batch, samplings, strict=True)):
            try:
                if id(prompt) not in encoded:
                    encoded[id(prompt)] = self._encode(prompt)
                generations.append(self._prepare(encoded[id(prompt)], one))
            except RequestError as error:
                raise naming_prompt(error, index, len(batch)) from None
        self._local.complete(generations)
        return [_completion(generation.choices[0]) for generation in generations]

    def chat(self, messages: Messages | str, sampling: Sampling | None = None) -> Completion:
        """Answers OpenAI-style messages. A string is one message from the user.

        An image is a part like {"type": "image_url", "image_url": {"url": URL}}, or like
        {"type": "image", "image": X}, where X is a `Path`, a file's bytes or a Pillow image.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not _is_chat(messages):
            raise RequestError(
                'chat takes a list of messages like {"role": "user", "content": "Hi"}; '
                "for token ids or several conversations, use generate."
            )
        return self.generate([messages], sampling)[0]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None
    ) -> Generator[str, None, Completion]:
        """Yields the output's text in pieces. Dropping or closing the iterator stops the work."""
        return _texts(stream_outputs(self, prompt, sampling))

    @interruptible
    def tokenize(self, prompt: Prompt) -> list[int]:
        """Returns the ids that the model would see."""
        return self._encode(prompt, only_ids=True).token_ids

    def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of token ids."""
        checked = token_ids("ids", ids)
        size = max(self._frontend.tokenizer.size, self._frontend.vocab_size)
        if (highest := max(checked, default=0)) >= size:
            raise RequestError(f"There is no token {highest}; this model's ids end at {size - 1}.")
        return self._frontend.tokenizer.decode(checked, skip_special_tokens=skip_special_tokens)

    @interruptible
    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """Returns [tokens, vocab], where row i holds the scores for the token after token i."""
        encoded = self._encode(prompt)
        self._frontend.check_prompt(encoded.token_ids)
        return self._local.logits(encoded.token_ids, encoded.images)

    def close(self) -> None:
        """Frees the weights and the cache. After it, only `tokenize` and `detokenize` work."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, prompt: Any, *, only_ids: bool = False) -> EncodedPrompt:
        if _is_chat(prompt):
            prompt = Conversation(prompt)
        elif isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise RequestError(
                "A prompt must be a string, a list of token ids or a list of messages, "
                f"not {type(prompt).__name__}."
            )
        return self._frontend.encode(prompt, any_length=only_ids, pixels=not only_ids)

    def _prepare(self, prompt: EncodedPrompt, sampling: object) -> Generation:
        self._local.check_open()
        if sampling is None:
            sampling = Sampling()
        if not isinstance(sampling, Sampling):
            raise RequestError(f"sampling must be a Sampling, not {type(sampling).__name__}.")
        return self._frontend.prepare(Request([prompt], sampling, greedy_by_default=True))

    def _run(self, generation: Generation) -> Generator[Output, None, Completion]:
        with closing(self._local.run([generation])) as outputs:
            yield from outputs
        return _completion(generation.choices[0])


@interruptible
def stream_outputs(
    llm: LLM, prompt: Prompt, sampling: Sampling | None = None
) -> Generator[Output, None, Completion]:
    """Is like `LLM.stream`, but yields each step's events, which tell thought from answer."""
    return llm._run(llm._prepare(llm._encode(prompt), sampling))


def _texts(outputs: Generator[Output, None, Completion]) -> Generator[str, None, Completion]:
    with closing(outputs):
        while True:
            try:
                text = next(outputs).text
            except StopIteration as end:
                completion: Completion = end.value
                return completion
            if text:
                yield text


def request_path(llm: LLM) -> tuple[Frontend, LocalEngine]:
    """Returns what an `LLM` is made of, for code in this package that makes its own requests."""
    return llm._frontend, llm._local


def _close_if_own(local: LocalEngine, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's ranks running
        local.close()


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_batch(prompts: object) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


def _completion(choice: Choice) -> Completion:
    request, output = choice.engine_request, choice.output
    tokens, scored = output.tokens, request.draw.logprobs is not None
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    prompt = None if request.prompt_logprobs is None else choice.prompt_tokens()
    assert output.end is not None
    return Completion(
        text=output.text,
        token_ids=[token.id for token in tokens],
        logprobs=logprobs if scored else None,
        finish_reason=output.end.reason,
        top_logprobs=[dict(token.top) for token in tokens] if scored else None,
        prompt_logprobs=None if prompt is None else [token.logprob for token in prompt],
        prompt_top_logprobs=None if prompt is None else [dict(token.top) for token in prompt],
        cached_tokens=choice.prefill.cached_tokens,
        reasoning=output.reasoning,
        content=output.content,
        drafted=choice.drafted,
        accepted=choice.accepted,
    )

"""The Python interface: text in, text out."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import CacheType, Precision
from halfbyte.completion import AsyncStream, Completion, completion_of
from halfbyte.errors import RequestError, SettingError, naming_prompt
from halfbyte.frontend.background import BackgroundStepper
from halfbyte.frontend.embeddings import embedding_width, unit_vector
from halfbyte.frontend.events import Output
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.interrupts import interruptible
from halfbyte.frontend.local import LocalEngine, start_locally
from halfbyte.frontend.request import Request
from halfbyte.images.policy import MediaPolicy
from halfbyte.option_types import COUNT
from halfbyte.options import Settings, parse_size
from halfbyte.progress import progress_bar
from halfbyte.quant.methods import Method
from halfbyte.sampling import CHECKS, Sampling, flag, token_ids
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

_SWITCHES = ("parallel_tool_calls", "add_generation_prompt", "continue_final_message")
_NEED_MESSAGES = ("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")


class ChatOptions(TypedDict, total=False):
    """The keywords that shape a conversation's prompt, as the server's fields of these names do."""

    adapter: str | Sequence[str | None] | None  # for any prompt; a list has one for each
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool
    continue_final_message: bool


class LLM:
    """A model, loaded into this process. The calls of threads and tasks are batched together.

    Args:
        model: A Hugging Face hub id, a folder, or a .gguf or .pt file.
        revision: A branch, tag or commit of the hub repository.
        adapter: A LoRA adapter's folder or hub id. "none" ignores one that lies beside the weights.
        adapters: Adapters' folders or hub ids, by the names that calls give as `adapter`. Calls
            with different adapters, or none, share steps.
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
        adapters: Mapping[str, str | os.PathLike[str]] | tuple[()] = (),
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
            adapters=_named_adapters(adapters),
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
        self._start(settings, media)

    def _start(self, settings: Settings, media: MediaPolicy) -> None:
        self._frontend, self._local = start_locally(settings)
        self._background = BackgroundStepper(self._local)
        # Its thread may outlive this object by a step, which closing would break into.
        weakref.finalize(self._background, _close_if_own, self._local, os.getpid())
        self._frontend.media = media

    @interruptible
    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        n: int = 1,
        progress: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Continues all the prompts together, and returns their completions in the same order.

        `sampling` may be a list, with one for each prompt. A lone prompt counts as a list of one.
        Every prompt is checked before any is computed. With `n`, each prompt has that many
        completions in a row. `progress` shows a bar on standard error.
        """
        generations = self._prepare(_as_batch(prompts), sampling, n, options)
        complete(self, generations, progress=progress)
        return _completions(generations)

    async def agenerate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        n: int = 1,
        progress: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Is `generate` for asyncio. Concurrent calls share steps, and cancelling one stops it."""
        batch = _as_batch(prompts)
        generations = await asyncio.to_thread(self._prepare, batch, sampling, n, options)
        with progress_bar(len(generations) * n, "answers", shown=progress) as advance:
            async with aclosing(self._background.run(generations, streamed=progress)) as outputs:
                async for output in outputs:
                    advance(output.end is not None)
        return _completions(generations)

    @overload
    def chat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...

    def chat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion | list[Completion]:
        """Answers OpenAI-style messages, or with `n` gives a list of answers.

        A string is one message from the user. An image is a part like {"type": "image_url",
        "image_url": {"url": URL}}, or like {"type": "image", "image": X}, where X is a `Path`, a
        file's bytes or a Pillow image.
        """
        answers = self.generate([_as_chat(messages)], sampling, n=1 if n is None else n, **options)
        return answers[0] if n is None else answers

    @overload
    async def achat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...

    @overload
    async def achat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...

    async def achat(
        self,
        messages: Messages | str,
        sampling: Sampling | None = None,
        *,
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion | list[Completion]:
        """Is `chat` for asyncio."""
        chats = [_as_chat(messages)]
        answers = await self.agenerate(chats, sampling, n=1 if n is None else n, **options)
        return answers[0] if n is None else answers

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[str, None, Completion]:
        """Yields the output's text in pieces. Dropping or closing the iterator stops the work."""
        return _texts(stream_outputs(self, prompt, sampling, **options))

    def astream(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream:
        """Is `stream` for `async for`. The prompt is read when the first piece is awaited."""

        async def pieces() -> AsyncGenerator[str | Completion, None]:
            generations = await asyncio.to_thread(self._prepare, [prompt], sampling, 1, options)
            async with aclosing(self._background.run(generations)) as outputs:
                async for output in outputs:
                    if text := output.text:
                        yield text
            yield _completions(generations)[0]

        return AsyncStream(pieces())

    @interruptible
    def embed(
        self,
        texts: Iterable[str | Sequence[int]] | str | Sequence[int],
        *,
        dimensions: int | None = None,
        adapter: str | None = None,
    ) -> NDArray[np.float32]:
        """Returns [texts, width]: a vector of length 1 for each text or list of token ids.

        Tokens are pooled as the checkpoint says, or else the last one stands for its text. With
        `dimensions`, only so many of the first elements are kept, and scaled to length 1 again.
        """
        self._local.check_open()
        frontend, batch = self._frontend.for_adapter(adapter), _as_batch(texts)
        for text in batch:
            if (
                _is_chat(text)
                or isinstance(text, bytes | Mapping)
                or not isinstance(text, Iterable)
            ):
                raise RequestError(f"embed takes strings or lists of token ids, not {text!r:.60}.")
        generation = frontend.prepare(Request(batch, embeds=True, dimensions=dimensions))
        self._local.complete([generation] if batch else [])
        width = embedding_width(frontend, dimensions)
        vectors = [unit_vector(choice.pooled, width) for choice in generation.choices]
        return np.array(vectors, np.float32).reshape(len(batch), width)

    @interruptible
    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """Returns the ids that the model would see.

        `add_generation_prompt=False` ends a conversation without opening another answer.
        """
        frontend = self._frontend.for_adapter(options.get("adapter"))
        return _encode(frontend, prompt, options, only_ids=True).token_ids

    def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of token ids."""
        checked = token_ids("ids", ids)
        size = max(self._frontend.tokenizer.size, self._frontend.vocab_size)
        if (highest := max(checked, default=0)) >= size:
            raise RequestError(f"There is no token {highest}; this model's ids end at {size - 1}.")
        return self._frontend.tokenizer.decode(checked, skip_special_tokens=skip_special_tokens)

    @interruptible
    def logits(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> NDArray[np.float32]:
        """Returns [tokens, vocab], where row i holds the scores for the token after token i."""
        frontend = self._frontend.for_adapter(options.get("adapter"))
        frontend.check_head()
        encoded = _encode(frontend, prompt, options)
        frontend.check_prompt(encoded.token_ids)
        return self._local.logits(encoded.token_ids, encoded.images, frontend.adapter)

    def close(self) -> None:
        """Frees the weights and the cache. After it, only `tokenize` and `detokenize` work."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, prompts: Sequence[object], sampling: object, n: int, options: ChatOptions
    ) -> list[Generation]:
        self._local.check_open()
        if not COUNT.allows(n):
            raise RequestError(f"n must be {COUNT.expected}, not {n!r}.")
        samplings = for_each(prompts, sampling, "Sampling objects")
        adapters = for_each(prompts, options.get("adapter"), "adapters")
        generations = []
        # So that a repeated prompt's images are read once.
        encoded = dict[tuple[int, int], EncodedPrompt]()
        for index, (prompt, one, name) in enumerate(zip(prompts, samplings, adapters, strict=True)):
            try:
                if not isinstance(one, Sampling | None):
                    raise RequestError(f"sampling must be a Sampling, not {type(one).__name__}.")
                frontend = self._frontend.for_adapter(name)
                if (key := (id(prompt), frontend.adapter)) not in encoded:
                    encoded[key] = _encode(frontend, prompt, options)
                request = Request([encoded[key]], one or Sampling(), n, greedy_by_default=True)
                generations.append(frontend.prepare(request))
            except RequestError as error:
                raise naming_prompt(error, index, len(prompts)) from None
        return generations

    def _run(self, generation: Generation) -> Generator[Output, None, Completion]:
        with closing(self._local.run([generation])) as outputs:
            yield from outputs
        return _completions([generation])[0]


@interruptible
def from_settings(settings: Settings, media: MediaPolicy) -> LLM:
    """Returns an `LLM` that may also have the settings that only `serve` takes."""
    llm = LLM.__new__(LLM)
    llm._start(settings, media)
    return llm


def complete(llm: LLM, generations: Sequence[Generation], *, progress: bool) -> None:
    """Runs generations to their ends, under a progress bar if one is wanted."""
    total = sum(len(generation.choices) for generation in generations)
    with (
        progress_bar(total, "answers", shown=progress) as advance,
        closing(llm._local.run(generations)) as outputs,
    ):
        for output in outputs:
            advance(output.end is not None)


@interruptible
def stream_outputs(
    llm: LLM, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[ChatOptions]
) -> Generator[Output, None, Completion]:
    """Is like `LLM.stream`, but yields each step's events, which tell thought from answer."""
    return llm._run(*llm._prepare([prompt], sampling, 1, options))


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


def _named_adapters(adapters: object) -> list[tuple[str, str]]:
    if not isinstance(adapters := adapters or {}, Mapping):
        raise SettingError(f'adapters must be like {{"name": "a/folder"}}, not {adapters!r}.')
    return [(k, os.fspath(v) if isinstance(v, os.PathLike) else v) for k, v in adapters.items()]


def _encode(
    frontend: Frontend, prompt: Any, options: ChatOptions, *, only_ids: bool = False
) -> EncodedPrompt:
    if unknown := options.keys() - ChatOptions.__annotations__:
        name = min(unknown)
        hint = f"; give it as Sampling({name}=...)" if name in CHECKS else ""
        raise TypeError(f"Unexpected keyword argument {name!r}{hint}.")
    if _is_chat(prompt):
        prompt = _conversation(prompt, options)
    elif isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise RequestError(
            "A prompt must be a string, a list of token ids or a list of messages, "
            f"not {type(prompt).__name__}."
        )
    elif given := next(filter(options.get, _NEED_MESSAGES), None):
        raise RequestError(f"{given} applies to messages, and this prompt is not; use chat.")
    return frontend.encode(prompt, any_length=only_ids, pixels=not only_ids)


def for_each(batch: Sequence[object], given: object, what: str) -> Sequence[object]:
    """Returns a setting for each prompt, given a list of them or one for all."""
    each = given if isinstance(given, list | tuple) else [given] * len(batch)
    if len(each) != len(batch):
        raise RequestError(
            f"There are {len(batch)} prompts but {len(each)} {what}; "
            "give one for each prompt, or one for all."
        )
    return each


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)


def _as_batch(prompts: object) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


def _as_chat(messages: Messages | str) -> Messages:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not _is_chat(messages):
        raise RequestError(
            'chat takes a list of messages like {"role": "user", "content": "Hi"}; '
            "for token ids or several conversations, use generate."
        )
    return messages


def _conversation(messages: Messages, options: ChatOptions) -> Conversation:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given.pop("adapter", None)
    for name in given.keys() & _SWITCHES:
        flag(name, given[name])
    return Conversation(messages, template_kwargs=given.pop("chat_template_kwargs", {}), **given)


def _completions(generations: Sequence[Generation]) -> list[Completion]:
    return [
        completion_of(choice, generation.choices[0])
        for generation in generations
        for choice in generation.choices
    ]

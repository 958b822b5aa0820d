"""TGI's routes."""

import time
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter, Request, Response

from halfbyte.errors import HalfbyteError
from halfbyte.frontend.generation import Generation
from halfbyte.server.bodies import JsonObject
from halfbyte.server.job import Job
from halfbyte.server.openai.chat import conversation_ids
from halfbyte.server.openai.requests import Conversation
from halfbyte.server.service import Service, ServiceDependency
from halfbyte.server.tgi.errors import describe
from halfbyte.server.tgi.reply import Writer, best_first
from halfbyte.server.tgi.requests import GenerateBody, RootBody
from halfbyte.server.tgi.translate import prepare_generations, truncated
from halfbyte.server.wire import (
    VERSION,
    event,
    event_stream,
    json_response,
    large_response,
    read_json,
    takes,
)
from halfbyte.text.tokenizers.base import Span, Tokenizer

router = APIRouter(tags=["TGI"])


@router.post("/", openapi_extra=takes(RootBody))
async def generate_either_way(request: Request, service: ServiceDependency) -> Response:
    """/generate_stream if `stream` is true, else /generate in an array. The input is prepended."""
    body = RootBody.parse(await read_json(request))
    writer = _writer(service, body, full_text_by_default=True)
    if body.stream:
        return _stream(service, body, writer)
    return await _whole(service, body, writer, in_array=True)


@router.post("/generate", openapi_extra=takes(GenerateBody))
async def generate(request: Request, service: ServiceDependency) -> Response:
    """Continues a text."""
    body = GenerateBody.parse(await read_json(request))
    return await _whole(service, body, _writer(service, body))


@router.post("/generate_stream", openapi_extra=takes(GenerateBody))
async def generate_stream(request: Request, service: ServiceDependency) -> Response:
    """Continues a text, with an event for each token."""
    body = GenerateBody.parse(await read_json(request))
    return _stream(service, body, _writer(service, body))


@router.post("/chat_tokenize", openapi_extra=takes(Conversation))
async def chat_tokenize(request: Request, service: ServiceDependency) -> Response:
    """The text and tokens that the model sees for a conversation."""
    return await service.prepare_conversation(_chat_tokenize, await read_json(request))


@router.get("/info")
async def info(service: ServiceDependency) -> Response:
    """The model and the server's limits, under the names of TGI 1 and of TGI 3."""
    limits, capacity = service.limits, service.capacity
    max_input = min(limits.max_input_tokens or capacity.max_model_len, capacity.max_model_len - 1)
    return json_response(
        {
            "model_id": service.model.names[0],
            "model_sha": service.model.commit,
            "model_pipeline_tag": "image-text-to-text"
            if service.frontend.takes_images
            else "text-generation",
            "model_device_type": _device_type(service),
            "max_concurrent_requests": limits.max_concurrent_requests,
            "max_best_of": limits.max_best_of,
            "max_stop_sequences": limits.max_stop_sequences,
            "max_input_tokens": max_input,
            "max_input_length": max_input,
            "max_total_tokens": capacity.max_model_len,
            "max_batch_total_tokens": capacity.cache_tokens,
            "max_client_batch_size": limits.max_prompts,
            "validation_workers": 1,  # processes: requests are prepared in the server's own
            "router": "halfbyte",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
        }
    )


async def tokenize(service: Service, data: JsonObject) -> Response:
    return await service.prepare(_tokenize, service.frontend.tokenizer, GenerateBody.parse(data))


def _writer(service: Service, body: GenerateBody, full_text_by_default: bool = False) -> Writer:
    asked = body.parameters.return_full_text
    full_text = full_text_by_default if asked is None else asked
    return Writer(body.parameters, service.frontend.tokenizer, body.inputs if full_text else "")


async def _whole(
    service: Service, body: GenerateBody, writer: Writer, in_array: bool = False
) -> Response:
    started = time.monotonic()
    job = service.submit(await service.prepare(prepare_generations, service, body, stream=False))
    await job.wait()
    ranked = best_first(job.generations)
    headers = _compute_headers(service, body) | _timing_headers(job, ranked[0], started)
    return await large_response(
        lambda: [writer.whole(*ranked)] if in_array else writer.whole(*ranked), headers
    )


def _stream(service: Service, body: GenerateBody, writer: Writer) -> Response:
    """As in TGI, the status is 200 and any refusal is the stream's only event."""

    async def events() -> AsyncIterator[str]:
        try:
            generations = await service.prepare(prepare_generations, service, body, stream=True)
            async for each in writer.events(service.submit(generations)):
                yield each
        except HalfbyteError as error:
            yield event(describe(error)[1])

    return event_stream(events(), _compute_headers(service, body))


def _device_type(service: Service) -> str:
    return "cuda" if "cuda" in service.capacity.device.lower() else "cpu"


def _compute_headers(service: Service, body: GenerateBody) -> dict[str, str]:
    return {"x-compute-type": _device_type(service), "x-compute-characters": str(len(body.inputs))}


def _timing_headers(job: Job, best: Generation, started: float) -> dict[str, str]:
    total = time.monotonic() - started
    seconds = {
        "x-total-time": total,
        "x-validation-time": job.submitted_at - started,
        "x-queue-time": job.queue_seconds,
        "x-inference-time": job.inference_seconds,
        "x-time-per-token": job.inference_seconds / len(best.tokens),
    }
    return {
        "x-compute-time": f"{total:.6f}",
        "x-prompt-tokens": str(len(best.prompt_ids)),
        "x-generated-tokens": str(len(best.tokens)),
        **{name: str(round(1000 * value)) for name, value in seconds.items()},
    }


def _tokenize(tokenizer: Tokenizer, body: GenerateBody) -> Response:
    spans = truncated(tokenizer.spans(body.inputs), body.parameters)
    return json_response(_located(spans, body.inputs.encode()))


def _chat_tokenize(service: Service, data: JsonObject) -> Response:
    # From the ids, since some chat formats have no text: encoding it again could give others.
    ids = conversation_ids(service, data)
    spans, text = [], bytearray()
    for token in ids:
        start = len(text)
        text += service.frontend.tokenizer.token_bytes(token)
        spans.append(Span(token, start, len(text)))
    tokens = _located(spans, bytes(text))
    return json_response(
        {"tokenize_response": tokens, "templated_text": text.decode(errors="replace")}
    )


def _located(spans: Sequence[Span], text: bytes) -> list[JsonObject]:
    return [
        {"id": id_, "text": text[start:stop].decode(errors="replace"), "start": start, "stop": stop}
        for id_, start, stop in spans
    ]

"""What one request may ask for, and how many may be in the server at once."""

from dataclasses import dataclass, field

from halfbyte.errors import RequestError
from halfbyte.text.images.policy import MediaPolicy

_TEXT_BODY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Limits:
    """Each default is above what real clients send; past it, a request gets a quick 4xx."""

    max_body_bytes: int | None = None  # None leaves room for text, and for images if they are taken
    max_json_depth: int = 64
    max_schema_bytes: int = 256 * 1024  # a JSON schema, regex or grammar; all tools together
    max_n: int = 128  # choices for one prompt
    max_prompts: int = 1024  # prompts in one request
    max_logprobs: int = 20
    max_stop_sequences: int = 64
    max_best_of: int = 8
    max_top_n_tokens: int = 20
    max_input_tokens: int | None = None  # None leaves it to the context length
    max_concurrent_requests: int = 1024  # running and waiting
    max_queued_sequences: int = 8192  # prompts times choices, over all requests
    max_unread_tokens: int = 16_384  # generated for a request whose client has stopped reading
    max_queued_image_bytes: int = 2 * 2**30  # of prepared pixels, over all requests
    media: MediaPolicy = field(default_factory=MediaPolicy)

    def body_bytes(self, *, with_images: bool) -> int:
        if self.max_body_bytes is not None:
            return self.max_body_bytes
        in_base64 = self.media.max_total_bytes * 4 // 3
        return _TEXT_BODY_BYTES + (in_base64 if with_images else 0)

    def check_sequences(self, count: int) -> None:
        if count > self.max_queued_sequences:
            raise RequestError(
                f"The request asks for {count} sequences (prompts times n), and the limit is "
                f"{self.max_queued_sequences}; split it into several."
            )

    def check_input(self, tokens: int) -> None:
        if self.max_input_tokens is not None and tokens > self.max_input_tokens:
            raise RequestError(
                f"The prompt has {tokens} tokens, and this server's --max-input-tokens is "
                f"{self.max_input_tokens}; shorten it."
            )

"""What one request may ask for, and how many may be in the server at once."""

from dataclasses import dataclass

from halfbyte.errors import RequestError


@dataclass(frozen=True)
class Limits:
    """Each default is above what real clients send; past it, a request gets a quick 4xx."""

    max_body_bytes: int = 16 * 1024 * 1024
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

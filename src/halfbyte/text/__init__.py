"""Between text and token ids: tokenizers, chat formats, tool calls, incremental decoding."""

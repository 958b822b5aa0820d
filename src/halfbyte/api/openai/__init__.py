"""The OpenAI API, as vLLM serves it."""

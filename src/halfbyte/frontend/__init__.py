"""The one request path, shared by `LLM` and the server: text to requests, updates to text."""

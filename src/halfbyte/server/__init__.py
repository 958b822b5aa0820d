"""The HTTP server: protocols, operations and the chat page."""

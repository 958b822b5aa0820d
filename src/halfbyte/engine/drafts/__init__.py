"""Speculative decoding: guesses of the next tokens, which one step checks together."""

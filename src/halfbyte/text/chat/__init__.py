"""Conversations into token ids."""

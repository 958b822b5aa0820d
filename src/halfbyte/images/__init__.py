"""Images in conversations: where they may come from, their pixels, and their tokens."""

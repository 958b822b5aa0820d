"""Tool calls: how each model family spells them, reading them, and forcing them."""

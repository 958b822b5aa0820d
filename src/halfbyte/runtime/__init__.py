"""A model on its devices: the loader, the memory plan, the runner and ranks."""

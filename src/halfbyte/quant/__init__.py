"""One weight type, and the schemes that decode into it."""

"""Files of tensors. A header is untrusted: whatever is wrong with it is a `CheckpointError`."""

"""The CUDA back end's tests and benchmark, for a machine with only a copy of this tree."""

"""NVIDIA GPUs, through PyTorch and Triton. Importing this package alone imports neither."""

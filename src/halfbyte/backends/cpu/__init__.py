"""The CPU back end: NumPy arrays, and the kernels in csrc/."""

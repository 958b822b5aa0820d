"""Quantizing a checkpoint for keeps, and measuring what a quantization costs."""

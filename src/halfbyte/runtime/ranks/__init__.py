"""Tensor parallelism: one model, split over processes that each hold a part of every layer."""

"""Devices: the operations that model code is written against, and their implementations."""

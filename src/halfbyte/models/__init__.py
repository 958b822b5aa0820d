"""Models, written once against `Backend`."""

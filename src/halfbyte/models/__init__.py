"""One decoder, written once against `Backend`; its loader, memory plan and runner."""

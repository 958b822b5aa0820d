"""The chat page in headless Chromium. As a package, its tests can share one browser."""

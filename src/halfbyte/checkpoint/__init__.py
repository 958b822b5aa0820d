"""From a folder, a file or a hub id to a plan of what to load."""

"""One module for each layout's config.

Its `describe` says which architecture a checkpoint claims. Its `read_config` reads the keys of a
plain transformer, and refuses those that would change one. A family calls it after adding its own
defaults, and after taking out the keys that it honours itself, by updating them to None.
"""

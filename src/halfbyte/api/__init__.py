"""Wire formats, with no I/O: each protocol translates a request in and events out."""

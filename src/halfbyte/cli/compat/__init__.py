"""Other programs' flags, variables and config keys, and what each means here."""

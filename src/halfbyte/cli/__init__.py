"""The `halfbyte` command: one file a subcommand."""

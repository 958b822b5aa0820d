"""The `halfbyte` command: one file a subcommand, beside what they share."""

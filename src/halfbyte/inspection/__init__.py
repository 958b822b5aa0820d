"""What `halfbyte inspect` finds out about a checkpoint, and how it shows that."""

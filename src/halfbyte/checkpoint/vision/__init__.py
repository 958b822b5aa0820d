"""The part of a checkpoint that sees. Whatever is wrong with it, the text is still served."""

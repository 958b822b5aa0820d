"""One file for each family of models, written against `Backend`, and the blocks they share."""

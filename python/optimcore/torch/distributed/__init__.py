"""Where ranks hold their parts of a model, and the collectives between them."""

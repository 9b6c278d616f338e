"""Commands around training: for the data before it, and for the weights and results after it."""

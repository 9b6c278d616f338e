"""Images with their targets, and the checks on them."""

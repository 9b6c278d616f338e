"""Features, scores and pictures."""

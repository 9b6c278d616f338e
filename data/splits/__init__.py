"""Splits without leaks: copies of an image, folds, and what a score must leave out."""

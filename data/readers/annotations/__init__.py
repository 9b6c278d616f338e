"""The files that labelling tools export: a reader for each, for masks and for several labels."""

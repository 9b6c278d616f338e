"""Ranks and devices, and how a job stops."""

"""The optimiser step, and the loop around it."""

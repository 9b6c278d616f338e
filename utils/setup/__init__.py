"""From a command to a run, or to a loaded model."""

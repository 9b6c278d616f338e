"""What a run or a tool keeps on disk."""

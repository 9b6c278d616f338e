"""What fine-tuning and probing share: labelled splits, cross-validation, and the final scores."""

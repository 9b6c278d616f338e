"""From files to batches: layouts, decoding, augmentation, sampling and loading."""

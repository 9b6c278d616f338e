"""From a set of images to batches on the device."""

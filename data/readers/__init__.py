"""From --root to sets of images: a reader for each way of storing them."""

"""From files to batches: layouts, decoding, augmentation, sampling and loading."""

if __name__ != "selfsight.data":  # a bare clone is on the path, and a second copy would have tables of its own
    raise ImportError("Import this package as selfsight.data.", name=__name__)

"""Encoders, pre-training methods, classifiers, and weights on their way in and out."""

if __name__ != "selfsight.models":  # a bare clone is on the path, and a second copy would have tables of its own
    raise ImportError("Import this package as selfsight.models.", name=__name__)

"""Encoders, pre-training methods, classifiers, and weights on their way in and out."""

"""Weights on their way in, from any format, and out, to timm, transformers or ONNX."""

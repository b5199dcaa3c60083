"""ONNX files, in both directions."""

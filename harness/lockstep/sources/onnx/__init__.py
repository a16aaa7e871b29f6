"""ONNX files as models. Only `format` can be imported without the `onnx` package."""

"""Looks inside a `.tflite` or an `.onnx` file, in the worker that runs it. It needs only NumPy."""

"""LiteRT's `.tflite` files, run op by op in NumPy."""

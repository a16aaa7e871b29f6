"""PyTorch modules, functions and exported programs, as ATen ops."""

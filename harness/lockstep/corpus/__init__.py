"""The op corpus: TensorFlow ops with their types, shapes and inputs, and their known failures."""

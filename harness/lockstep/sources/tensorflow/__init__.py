"""TensorFlow and Keras models as a source. Every module here but `format` imports TensorFlow.

All use of TensorFlow's private API lives in this package.
"""

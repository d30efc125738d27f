"""The backend for TensorFlow in graph mode, and helpers for checkpoints and devices.

The Keras backend uses those helpers too.
"""

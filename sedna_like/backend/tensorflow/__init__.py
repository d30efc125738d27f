"""The TensorFlow graph-mode backend, with checkpoint and device helpers that Keras's uses too."""

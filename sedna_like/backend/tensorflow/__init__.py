"""TensorFlow itself: graphs and sessions, modules, checkpoints and devices."""

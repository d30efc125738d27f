"""The Keras backend: train, clone, save and load Keras 3 models, and run tf_keras ones."""

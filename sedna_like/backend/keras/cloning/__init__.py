"""Clone a Keras 3 model, or reset one that cannot be cloned."""

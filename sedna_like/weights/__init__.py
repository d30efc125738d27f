"""A model's tensors: their layout, and their form as bytes."""

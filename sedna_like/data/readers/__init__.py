"""A reader for each kind of file, and `load`, which chooses among them."""

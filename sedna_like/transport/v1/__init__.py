"""Generated from proto/sedna_like/v1 by `make proto`."""

"""Find and read stored models (files, versions, aliases, checkpoints) without running them."""

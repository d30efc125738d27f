"""What the columns and labels mean: each site describes its own, and all adopt one schema."""

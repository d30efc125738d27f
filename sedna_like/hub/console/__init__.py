"""The hub's console: read-only web pages on its sites and jobs, which update by themselves."""

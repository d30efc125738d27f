"""Every setting, defined once: each field is a keyword, a flag and an environment variable."""

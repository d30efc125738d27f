"""The data schema (columns, categories, classes, scaling) that all sites of a job agree on."""

"""A job's round rules as a state machine. It does no I/O, and callers pass in the time."""

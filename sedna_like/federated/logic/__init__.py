"""The rules of a job as a state machine. It does no I/O, and is told the time."""

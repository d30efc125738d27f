"""Storage in a local folder or in S3, and the checkpoints that a job keeps there."""

"""A standing federation's centre: the hub that runs many jobs, and the calls that manage them."""

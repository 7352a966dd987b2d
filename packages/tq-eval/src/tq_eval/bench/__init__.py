"""`tq bench`: speed beside the fastest rival, in one run."""

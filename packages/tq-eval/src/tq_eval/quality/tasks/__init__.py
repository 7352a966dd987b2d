"""Each task of `tq eval` turns its inputs into jobs that any engine can run."""

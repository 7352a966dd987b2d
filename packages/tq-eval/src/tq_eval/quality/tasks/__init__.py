"""The tasks of `tq eval`. Each one turns its inputs into jobs that any engine can run."""

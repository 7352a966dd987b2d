"""Measures what compression does to results: `tq eval`, `tq compare` and `tq validate`."""

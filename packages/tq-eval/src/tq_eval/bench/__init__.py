"""The `tq bench` benchmarks. Each times TurboQuant and its rivals in the same run."""

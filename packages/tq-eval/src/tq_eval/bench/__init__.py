"""Each `tq bench` benchmark times TurboQuant and its rivals in the same run."""

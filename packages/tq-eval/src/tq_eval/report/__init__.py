"""Presents results: as tables in the terminal, and as the page and plots of `tq report`."""

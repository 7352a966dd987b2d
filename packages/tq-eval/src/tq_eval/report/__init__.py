"""`tq report`: result files as one page."""

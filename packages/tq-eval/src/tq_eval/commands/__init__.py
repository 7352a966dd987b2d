"""The options of the larger commands. Each imports its work only when it runs."""

"""Storage: fits codecs to a profile, and arranges the memory that holds their pages."""

"""Stores measurements with their provenance, and summarizes them."""

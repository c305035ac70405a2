"""Quantised tables, which are only read."""

"""Addresses, URLs and paths as values. No I/O."""

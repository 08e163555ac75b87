"""Reads what an answer has used, and prices it."""

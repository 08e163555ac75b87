"""Reads what an answer has used, prices it, and shapes its errors."""

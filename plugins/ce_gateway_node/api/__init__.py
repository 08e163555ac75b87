"""The CE HTTP API."""

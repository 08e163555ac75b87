"""One call's life, and how it ended."""

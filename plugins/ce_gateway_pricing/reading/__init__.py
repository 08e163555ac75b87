"""Readers of JSON requests and of answers. `[llm]` uses them too."""

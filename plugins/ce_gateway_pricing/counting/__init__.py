"""Rules that read a request or its answer: `count` and `when`."""

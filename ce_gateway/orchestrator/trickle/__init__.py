"""The trickle routes."""

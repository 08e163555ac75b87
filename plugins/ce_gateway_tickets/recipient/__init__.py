"""Being paid in tickets."""

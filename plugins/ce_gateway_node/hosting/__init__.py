"""Running other members' jobs, and reaching them."""

"""What an operator does to customers, by command or over the admin API."""

"""What is signed, for whom, and within which limits. It knows no rail."""

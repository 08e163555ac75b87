"""Sessions: slots, lifetimes and the meter."""

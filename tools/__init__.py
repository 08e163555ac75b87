"""Scripts for those who work on the gateway. None is installed."""

"""The apps and runners that the operator has written down."""

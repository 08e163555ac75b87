"""`ce-gateway chain` and `ce-gateway key`."""

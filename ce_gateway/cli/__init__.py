"""The `ce-gateway` command."""

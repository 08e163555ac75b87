"""The buyer's half: `ce-gateway pay --wallet`."""

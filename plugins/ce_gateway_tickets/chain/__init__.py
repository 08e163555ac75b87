"""The chains that tickets are redeemed on, and the ETH/USD rate."""

"""The x402 wire formats and EIP-3009 signatures. Nothing here does I/O."""

"""The ledger's records, state and rules. No I/O."""

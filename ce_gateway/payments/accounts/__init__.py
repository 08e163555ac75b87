"""The accounts: what the ledger has recorded, and reports of it."""

"""How every node reaches the same ledger: the shared log, its follower, and the node's copy."""

"""The seller's half: offers, proofs, and outcomes that are not known yet."""

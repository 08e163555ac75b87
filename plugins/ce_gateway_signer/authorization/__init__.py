"""Who may have the signer sign."""

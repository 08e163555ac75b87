"""The log that members share, and what this node keeps of it."""

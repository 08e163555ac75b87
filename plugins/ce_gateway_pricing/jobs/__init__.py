"""Work that outlasts its call, and whose it is."""

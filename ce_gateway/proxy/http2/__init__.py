"""HTTP/2 on the wire, towards clients and towards apps."""

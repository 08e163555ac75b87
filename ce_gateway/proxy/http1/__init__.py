"""HTTP/1.1 on the wire: aiohttp's server towards clients, and httptools towards apps."""

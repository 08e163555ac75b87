"""HTTP/1.1 on the wire: aiohttp's parser towards clients, and httptools towards apps."""

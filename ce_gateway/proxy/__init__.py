"""The one data path: HTTP, SSE and WebSocket between a client and an upstream."""

"""WebSocket, once both sides have switched to it."""

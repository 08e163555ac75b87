"""Tickets, keys and messages. No I/O."""

"""Trickle: channels of numbered segments that are read while they are written."""

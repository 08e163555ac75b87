"""Whoever checks an authorization and puts it on the chain."""

"""Changing settings and plugins while the gateway runs."""

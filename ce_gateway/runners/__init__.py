"""Runners: what they say about themselves, who may say it, and when they are gone."""

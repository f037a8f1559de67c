"""Finds out by experiment how to call a target and how it behaves, before any search begins."""

"""Finds out by experiment how to call a target, and which traits it has, before any search begins."""

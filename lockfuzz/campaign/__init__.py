"""Checks one target within a budget, in supervisor processes."""

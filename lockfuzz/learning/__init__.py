"""Finds out by experiment how to call a target, and what kind of lock it is."""

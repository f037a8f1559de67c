"""Starts the processes that become workers."""

"""Follows the workers' threads, and notes what lockfuzz cannot control."""

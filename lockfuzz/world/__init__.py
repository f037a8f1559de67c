"""Runs actions on real processes and says what it saw. It judges nothing."""

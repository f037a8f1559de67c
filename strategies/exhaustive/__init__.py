"""The exhaustive search: every schedule within bounds."""

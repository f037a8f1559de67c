"""The exhaustive search, which tries every schedule within given bounds. `explorer` describes the algorithm."""

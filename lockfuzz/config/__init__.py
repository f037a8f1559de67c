"""Turns the user's flags, keyword arguments and pyproject.toml into a `Plan`, which says what to check and how."""

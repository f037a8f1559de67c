"""The steered search: it returns to what was new, and tries what has been tried least."""

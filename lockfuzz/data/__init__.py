"""Plain data that every other package speaks, and how it reads as text."""

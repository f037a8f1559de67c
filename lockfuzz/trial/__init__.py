"""Runs schedules, by connecting the real processes of `world/` with the hazards and the oracle."""

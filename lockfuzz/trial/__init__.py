"""Runs schedules: it applies hazards to the real processes of `world/`, and has `oracle/` check the invariants."""

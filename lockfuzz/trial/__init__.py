"""Runs a schedule: joins the world, the hazards and the oracle."""

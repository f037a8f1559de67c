"""Turns the violations that a search meets into findings: it shrinks, confirms, explains and replays them."""

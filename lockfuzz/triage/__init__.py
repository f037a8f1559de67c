"""This package turns the violations that a search meets into findings: it shrinks, confirms, explains and replays."""

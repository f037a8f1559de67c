"""From the violations that a search meets to findings: shrunk, confirmed, explained and replayable."""

"""Runs actions on real processes and reports what happened. Judging the outcome is left to `oracle/`."""

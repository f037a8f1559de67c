"""From what a user says, in any of the ways in, to a plan that a campaign can run."""

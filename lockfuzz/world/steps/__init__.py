"""Takes the workers through one step, until all of them are at rest."""

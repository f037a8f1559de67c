"""Report writers. They read findings and results, and nothing else."""

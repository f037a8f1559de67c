"""Small scripts for two machines, and what a real NFS client answers to each of their lines."""

"""This package has small scripts for two machines that share a folder, and a real NFS client's answer to each line."""

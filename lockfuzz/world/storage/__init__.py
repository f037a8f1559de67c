"""Models the storage beneath the sandbox's files: an NFS mount, or an ext4 disk that can lose power.

The default storage, a local disk with the power on, needs no model.
"""

"""What lies beneath the sandbox's files. A local disk with the power on, which is the default, needs no code here."""

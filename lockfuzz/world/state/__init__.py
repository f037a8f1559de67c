"""What a schedule's workers, their threads and their calls are doing at the moment."""

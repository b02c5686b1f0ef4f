"""What runs in drivers and workers: submitting, owning and executing."""

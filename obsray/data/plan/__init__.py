"""What a dataset is to do, and how that becomes operators."""

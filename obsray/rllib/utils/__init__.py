"""Small parts that algorithms share."""

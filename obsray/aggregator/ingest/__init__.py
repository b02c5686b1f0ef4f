"""Taking in the records of every node, and offering the store to readers on other machines."""

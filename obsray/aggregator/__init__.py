"""From journals to stored, merged history."""

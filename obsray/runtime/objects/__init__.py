"""A node's shared-memory store: the arena, spilling, and transfer between nodes."""

"""A driver's or worker's connection to its cluster: the threads and sockets around the owner's state."""

"""Starting, supervising and stopping the daemons of one node."""

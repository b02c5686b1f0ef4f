"""The web pages of a cluster, running or ended, and the guard in front of its REST routes."""

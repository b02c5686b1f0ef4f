"""What the oven adds to the catalogue, to `why` and to the dashboard."""

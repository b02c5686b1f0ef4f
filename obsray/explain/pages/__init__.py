"""What a page of the dashboard is made of. Libraries build their own pages from these."""

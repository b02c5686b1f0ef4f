"""The cluster's metrics: merged from every process, computed from events, scraped and pushed."""

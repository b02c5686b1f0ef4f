"""From journals to the store. The aggregator does this live, and a reader does it after a crash."""

"""One module for each dashboard, with a `DASHBOARD` at its top level."""

"""What `obsray.serve` adds to the catalogue, to `why` and to the dashboard. See `obsray.base.libraries`."""

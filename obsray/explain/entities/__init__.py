"""The explainers of the core's own entities, one module for each kind. See `obsray.explain.hooks`."""

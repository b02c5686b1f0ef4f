"""Growing and shrinking a cluster with its demand. Programs use `obsray.autoscaler.sdk`."""

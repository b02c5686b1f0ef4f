"""The `obsray` command."""

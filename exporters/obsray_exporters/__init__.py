"""The sinks that ship with obsray, built on `obsray.events` alone."""

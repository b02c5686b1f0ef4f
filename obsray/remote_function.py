"""What `remote` makes of a function, where Ray keeps it."""

from obsray.api.remote_function import RemoteFunction

__all__ = ["RemoteFunction"]

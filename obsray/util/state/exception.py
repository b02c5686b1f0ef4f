class RayStateApiException(Exception):
    """The history cannot be read, or has no answer."""


class ServerUnavailable(RayStateApiException):
    """There is no such cluster."""

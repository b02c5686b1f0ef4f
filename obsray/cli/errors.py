"""How a command fails: one line that names the cause and a remedy, and an exit status."""


class Failure(Exception):
    """The command could not do its work."""

    status = 1


class Misuse(Failure):
    """It was asked wrongly."""

    status = 2

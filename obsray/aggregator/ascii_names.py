"""Names in other scripts, for stores that keep only a name's ASCII letters and digits.

Loki and Prometheus turn each other character into `_`. Two names can become one there, and a name with
nothing left gets its whole request refused.
"""

import re

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_NOT_KEPT = re.compile(r"[^A-Za-z0-9]")


def as_stored(name: str) -> str:
    return _NOT_KEPT.sub("_", name)


def spelled(name: str) -> str:
    """`größe` is `gr_u00f6_u00df_e`. An ASCII name stays as it is."""
    if name.isascii():
        return name
    codes = _NOT_ASCII.sub(lambda run: "".join(f"_u{ord(each):04x}" for each in run[0]) + "_", name)
    return codes[not name[0].isascii() : len(codes) - (not name[-1].isascii())]


def usable(name: str) -> str:
    """The name itself, unless a store would be left with nothing of it."""
    if as_stored(name).strip("_"):
        return name
    return "_".join(f"u{ord(each):04x}" for each in name) or "unnamed"

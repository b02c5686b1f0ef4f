"""Durations, sizes and counts as people read them. `settings.py` parses what people type."""


def duration(nanoseconds: float) -> str:
    """`250 ms`, `42 s` or `1.5 h`, from the difference of two timestamps."""
    return seconds(nanoseconds / 1e9)


def seconds(amount: float) -> str:
    """Like `duration`. It is never negative, though two machines' clocks may disagree by more than a short wait."""
    if amount <= 0:
        return "0 s"
    if amount < 0.0009995:
        return f"{amount * 1e6:.0f} µs"
    if amount < 0.9995:
        return f"{amount * 1e3:.{1 if amount < 0.00995 else 0}f} ms"
    if amount < 119.5:
        return f"{amount:.{1 if amount < 9.95 else 0}f} s"
    if amount < 7170:
        return f"{amount / 60:.0f} min"
    return f"{amount / 3600:.1f} h" if amount < 172_800 else f"{amount / 86_400:.1f} days"


def size(number_of_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number_of_bytes < 1024:
            return f"{number_of_bytes:.{1 if unit != 'B' and number_of_bytes < 10 else 0}f} {unit}"
        number_of_bytes /= 1024
    return f"{number_of_bytes:.1f} TiB"


def count(number: int, noun: str, plural: str | None = None) -> str:
    regular = f"{noun[:-1]}ies" if noun.endswith("y") and noun[-2:-1] not in "aeiou" else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural or regular}"

"""The names that Prometheus gives to OTLP metrics, so that scraping and pushing agree."""

import re

from obsray.aggregator import ascii_names

_UNITS = {
    "d": "days", "h": "hours", "min": "minutes", "s": "seconds", "ms": "milliseconds", "us": "microseconds",
    "ns": "nanoseconds", "By": "bytes", "KiBy": "kibibytes", "MiBy": "mebibytes", "GiBy": "gibibytes",
    "TiBy": "tibibytes", "KBy": "kilobytes", "MBy": "megabytes", "GBy": "gigabytes", "TBy": "terabytes",
    "m": "meters", "V": "volts", "A": "amperes", "J": "joules", "W": "watts", "g": "grams", "Cel": "celsius",
    "Hz": "hertz", "%": "percent", "1": "",
}  # fmt: skip
_PER = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "y": "year"}
_WORD = re.compile(r"[A-Za-z0-9:]+")

RESERVED_LABELS = ("job", "instance", "le")
"""Prometheus sets these itself, and two series that differed only there would collide."""


def _unit_word(text: str, known: dict[str, str]) -> str:
    text = text.strip()
    return "" if "{" in text or "}" in text else "_".join(_WORD.findall(known.get(text, text)))


def pushed_name(name: str) -> str:
    return ascii_names.usable(ascii_names.spelled(name))


def metric_name(name: str, kind: str, unit: str) -> str:
    words = _WORD.findall(pushed_name(name))
    main, _, per = unit.partition("/")
    main, per = _unit_word(main, _UNITS), _unit_word(per, _PER)
    words += [suffix for suffix in (main, per and f"per_{per}") if suffix and suffix not in words]
    if last := "total" if kind == "counter" else "ratio" if (kind, unit) == ("gauge", "1") else "":
        words = [*(word for word in words if word != last), last]
    joined = "_".join(words)
    return f"_{joined}" if joined[0].isdigit() else joined


def label_name(name: str) -> str:
    cleaned = ascii_names.as_stored(ascii_names.spelled(name))
    if cleaned in RESERVED_LABELS:
        return f"exported_{cleaned}"
    if cleaned[:1].isalpha():
        return cleaned
    return f"key{cleaned}" if cleaned.startswith("_") else f"key_{cleaned}"


def sample_names(name: str, kind: str) -> tuple[str, ...]:
    """Every name that a metric takes up when it is scraped."""
    return (name, f"{name}_bucket", f"{name}_sum", f"{name}_count") if kind == "histogram" else (name,)

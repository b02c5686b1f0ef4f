"""The tables, charts, figures and text that a page returns."""

from obsray.explain.pages.blocks import *  # noqa: F403

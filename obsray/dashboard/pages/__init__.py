"""The core's pages, a module for each area. A library has an `observability/pages.py`."""

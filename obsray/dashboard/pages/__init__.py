"""One module for each area, found by discovery. It defines `PAGES`, and may define `PANELS`."""

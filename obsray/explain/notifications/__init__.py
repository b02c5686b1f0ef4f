"""Tells the URLs of `OBSRAY_NOTIFY` about findings and failed jobs. It runs in the watcher."""

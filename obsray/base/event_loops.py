"""Event loops for our own threads."""

import asyncio


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop's, if it is installed: a turn of it costs a fraction of asyncio's."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()

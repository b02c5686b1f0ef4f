"""`multiprocessing.Pool` on a cluster."""

from multiprocessing import JoinableQueue, TimeoutError

from obsray.util.multiprocessing.pool import Pool

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]

import time


def wait_until(condition, timeout=60.0, what=None):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"the condition at {code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            raise AssertionError(f"waited {timeout:g} s for {what or where}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value

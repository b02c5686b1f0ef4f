import math

from obsray.base.exceptions import TaskCancelledError


class RayServeException(Exception):
    """The base of Serve's own errors."""


class BackPressureError(RayServeException):
    """This caller already has `max_queued_requests` waiting for the deployment."""

    def __init__(
        self,
        num_queued_requests: int,
        max_queued_requests: int,
        status_code: int = 503,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(num_queued_requests, max_queued_requests, status_code, retry_after_s)
        self.status_code = status_code
        self.retry_after_s = retry_after_s
        self.message = (
            f"Request refused: every replica is full and the queue is too "
            f"(num_queued_requests={num_queued_requests}, max_queued_requests={max_queued_requests})."
        )

    def __str__(self) -> str:
        return self.message


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The request was cancelled before it finished."""

    def __init__(self, request_id: str | None = None) -> None:
        TaskCancelledError.__init__(self)
        self.request_id = request_id

    def __reduce__(self) -> tuple[type["RequestCancelledError"], tuple[str | None]]:
        return type(self), (self.request_id,)

    def __str__(self) -> str:
        return (
            f"Request {self.request_id} was cancelled." if self.request_id else "The request was cancelled."
        )


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica and will get none: it failed to deploy, or is gone."""


def refusal_for(error: BaseException | None) -> tuple[int, str, int | None] | None:
    """The HTTP status, text and seconds of `Retry-After` for an error that is no fault of the user's code."""
    while (cause := getattr(error, "cause", None)) is not None:  # It was raised in another replica.
        error = cause
    if isinstance(error, ExceptionGroup):  # The calls were made in a task group.
        refusals = [refusal_for(each) for each in error.exceptions]
        return refusals[0] if all(refusals) else None
    if isinstance(error, BackPressureError):
        wait = error.retry_after_s
        return error.status_code, str(error), None if wait is None else math.ceil(wait)
    if isinstance(error, DeploymentUnavailableError):
        return 503, "The deployment is unavailable. `obsray serve status` says why.", None
    return None

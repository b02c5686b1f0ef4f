"""An owner's part in `obsray cancel`: ending the tasks that were named, and saying how that went."""

from typing import TYPE_CHECKING

from obsray.runtime.owner.task import CANCELLED, CANCELLING
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Cancel
from obsray.wire.messages.control import CancelTasks, TasksCancelled
from obsray.wire.requests import Respond

if TYPE_CHECKING:
    from obsray.runtime.owner.state import OwnerState

_LOOK_SECONDS = 0.1
_LOOKS = 50


def cancel_named(owner: "OwnerState", request: CancelTasks, answer: Respond) -> None:
    """Answers once they have all ended, or after a few seconds."""
    named = [
        task
        for task in owner.tasks.live.values()
        if task.task_id == request.task_id or task.recipe.label == request.label
    ]
    # The newest go first, or they would fail for want of an earlier one's result.
    for task in reversed(named):
        owner.cancel(Cancel(task.task_id, False, True, request.user), owner.peers.address)
    sent = [task for task in named if not task.done]
    at_once = sum(task.state is CANCELLED for task in named)

    def kill_the_rest() -> None:
        failure = Failure("CANCELLED", f"its task was cancelled by {request.user}, and did not stop")
        for task in sent:
            if task.state is CANCELLING and task.queue.actor_id is None:
                owner.leasing.kill_running(task, failure)

    def look(looks_left: int) -> None:
        running = [task for task in sent if task.state is CANCELLING]
        if running and looks_left:
            owner.effects.later(_LOOK_SECONDS, lambda: look(looks_left - 1))
        else:
            actors = sorted({task.queue.actor_id for task in running if task.queue.actor_id})
            answer(
                TasksCancelled(at_once + sum(task.state is CANCELLED for task in sent), len(running), actors)
            )

    if sent:
        owner.effects.later(request.grace, kill_the_rest)
    look(_LOOKS)

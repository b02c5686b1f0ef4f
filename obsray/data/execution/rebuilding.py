"""Makes lost blocks again, by running the tasks that made them, and those that made their inputs."""

from collections.abc import Callable, Iterable

import obsray
from obsray.data.exceptions import ExecutionError
from obsray.data.execution.attempts import Task
from obsray.data.execution.launchers import Job
from obsray.data.execution.task_operator import TaskOperator
from obsray.data.work.lineage import Block, Lineage

_MOST_REBUILDS = 20


class Rebuilder:
    """Sees to it that each task whose block is wanted runs again, once at a time."""

    def __init__(self, operator_for: Callable[[Job], TaskOperator]) -> None:
        self._operator_for = operator_for
        self._active: dict[Lineage, tuple[TaskOperator, Task]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._active)

    def want(self, blocks: Iterable[Block]) -> bool:
        """Call at each step, with all the lost blocks that something waits for.

        True if an exchange now has to divide its input again.
        """
        self._active = {
            lineage: (operator, task)
            for lineage, (operator, task) in self._active.items()
            if not task.done and not operator.ended
        }
        # All the way back before any task runs, so that a task which several need runs only once.
        wanted, exchanges = list(blocks), False
        while wanted:
            lineage = wanted.pop().lineage
            assert lineage is not None
            if lineage in self._active:
                continue
            lineage.fruitless_rebuilds += 1
            if lineage.fruitless_rebuilds > _MOST_REBUILDS:
                raise ExecutionError(
                    f"a block of {lineage.job.name} was made {_MOST_REBUILDS} times, and each time it was lost "
                    "before it could be read. See `obsray events --severity warning`."
                )
            operator = self._operator_for(lineage.job)
            task = operator.rebuild(lineage)
            self._active[lineage] = operator, task
            wanted += (block for block in task.inputs if block.lost)
            exchanges = exchanges or not lineage.final
        return exchanges


def lost_alike(lost: Iterable[Block], others: Iterable[Block]) -> list[Block]:
    """Those from the same operators that are lost too. One by one, each would cost a whole exchange."""
    jobs = {block.lineage.job for block in lost if block.lineage is not None}
    alive = {node["NodeID"] for node in obsray.nodes() if node["Alive"]}
    suspects = [
        b for b in others if b.lineage is not None and b.lineage.job in jobs and b.lineage.node not in alive
    ]
    return [block for block in suspects if block.probe()]

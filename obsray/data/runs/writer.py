"""Runs a plan into a folder as one transaction, from the start or from where an earlier run stopped."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from obsray.base import terminal
from obsray.data.compute import Compute
from obsray.data.context import DataContext
from obsray.data.datasource import SaveMode
from obsray.data.exceptions import ExecutionError
from obsray.data.execution.losses import Losses
from obsray.data.io import one_schema, partitions, sink
from obsray.data.io.sink import Sink, Write, Written
from obsray.data.plan import nodes
from obsray.data.plan.units import Layout, Units
from obsray.data.runs import fingerprint, resumption, transaction
from obsray.data.runs.execution import Execution, new_seed, sizing_of
from obsray.data.runs.fingerprint import Fingerprint
from obsray.data.runs.resumption import Done, Plan, Progress
from obsray.data.runs.transaction import Owner, Transaction
from obsray.data.work.stats import ExecutionStats

_log = logging.getLogger("obsray.data")


@dataclass
class Writer:
    """One call of a `write_*` method."""

    plan: nodes.Node
    context: DataContext
    label: str | None
    sink: Sink
    compute: Compute
    mode: SaveMode
    started: Callable[[ExecutionStats], None]

    def run(self, resume: bool, create: bool) -> None:
        still_open = transaction.prepare(self.sink.folder, create)
        if resume:
            self._resume(still_open)
        elif self._may_begin():
            write = Transaction(self.sink.folder, transaction.new_id())
            try:
                write.open(resumable=False)
                with self._execution(write) as execution:
                    files = [file for piece in execution.uncommitted() for file in sink.listed(piece.fetch())]
                    write.commit(self._with_one_schema(write, files), self.mode)
            except BaseException:
                # What cannot be cleared now stays hidden, and the first error says more.
                with contextlib.suppress(OSError):
                    write.abort()
                raise

    def _may_begin(self) -> bool:
        folder, by = self.sink.folder, list(self.sink.partition_columns)
        if self.mode == SaveMode.OVERWRITE_PARTITIONS and (
            odd := partitions.out_of_place(folder.contents(), by)
        ):
            raise ValueError(
                f"{folder.at(odd)} is not partitioned by {by}, so its rows could not be replaced. Give the "
                "partition_cols that the folder has, in their order, or set mode='overwrite'."
            )
        if self.mode not in (SaveMode.IGNORE, SaveMode.ERROR, SaveMode.CREATE) or not folder.contents():
            return True
        if self.mode == SaveMode.IGNORE:
            return False
        raise ValueError(f"{folder.path} exists already; set mode='append' or mode='overwrite'")

    def _execution(
        self, write: Transaction, units: Units | None = None, losses: Losses | None = None
    ) -> Execution:
        plan = nodes.Map((self.plan,), Write(replace(self.sink, id=write.id)), self.compute)
        losses = losses or Losses(self.context, write.bad_rows_name)
        execution = Execution(plan, self.context, self.label, units=units, losses=losses)
        self.started(execution.stats)
        write.executions.append(execution)
        return execution

    def _with_one_schema(self, write: Transaction, files: list[Written]) -> list[Written]:
        schema, odd = one_schema.odd_files(files, self.sink.encoder)
        if not odd:
            return files
        write.superseded = True
        source = one_schema.Rewrite(replace(self.sink, id=write.id), odd, schema)
        context = replace(self.context, max_errored_blocks=0, bad_rows_path=None)
        with Execution(nodes.Read((), source, self.compute), context, None) as execution:
            write.executions.append(execution)
            again = [file for table in execution.tables() for file in sink.listed(table)]
        replaced = {file.name for file in odd}
        return [*(file for file in files if file.name not in replaced), *again]

    def _resume(self, still_open: dict[str, Owner]) -> None:
        folder, checkpoint = self.sink.folder, self.context.checkpoint_config
        settings = {k: v for k, v in vars(self.sink).items() if k != "folder"}
        now = fingerprint.of(self.plan, (settings, str(self.mode)))
        if resumption.is_finished(folder, now, self.mode == SaveMode.APPEND):
            _log.warning("%s", terminal.safe(f"An earlier run finished the write to {folder.path}."))
            with Execution(nodes.Input((), (), "AlreadyWritten"), self.context, self.label) as execution:
                self.started(execution.stats)
                list(execution.pieces())
            return
        write, plan = self._unfinished(still_open, now)
        if not self._may_begin():
            return
        progress = Progress(folder, write.id, checkpoint)
        try:
            write.open(resumable=True)
            self._run_units(write, plan, progress)
        except BaseException:
            with contextlib.suppress(OSError):
                write.let_go()
            raise

    def _unfinished(self, still_open: dict[str, Owner], now: Fingerprint) -> tuple[Transaction, Plan]:
        """The write to carry on, or a new one."""
        folder, refusal = self.sink.folder, None
        for write, owner in still_open.items():
            progress = Progress(folder, write, self.context.checkpoint_config)
            plan = progress.plan() if owner.resumable else None
            changed = plan and resumption.difference(plan.fingerprint, now)
            if plan and not changed:
                if owner.alive:
                    raise ExecutionError(
                        f"the process {owner.pid} is still running this write to {folder.path}"
                    )
                return Transaction(folder, write, inherited=True), plan
            if plan and not owner.alive:
                refusal = (
                    f"cannot resume the write to {folder.path}, since {changed}. Undo that; or to start afresh, "
                    f"delete the file {progress.plan_path}."
                )
            elif owner.alive is False:
                Transaction(folder, write, inherited=True).abort()
        if refusal:
            raise ExecutionError(refusal)
        planned = nodes.Map((self.plan,), Write(self.sink), self.compute)
        return Transaction(folder, transaction.new_id()), Plan(
            now, Layout(sizing_of(planned, self.context), new_seed())
        )

    def _run_units(self, write: Transaction, plan: Plan, progress: Progress) -> None:
        earlier, checkpoint = progress.done(), self.context.checkpoint_config
        forgets = checkpoint is not None and checkpoint.delete_checkpoint_on_success
        units = Units(plan.layout, {(unit, done.stamp) for done in earlier for unit in done.units})
        losses = Losses(self.context, write.bad_rows_name)
        losses.forget_all_but([unit for done in earlier for unit in done.units])
        losses.bad_rows = sum(done.bad_rows for done in earlier)
        losses.errored_blocks = sum(done.errored_blocks for done in earlier)
        with self._execution(write, units, losses) as execution:
            progress.save_plan(plan)
            now = list(_recorded(execution, units, losses, progress))
            kept = [done for done in earlier if units.stamp(done.units[0]) == done.stamp]
            files = self._with_one_schema(write, [file for done in (*kept, *now) for file in done.files])
            if not forgets:
                resumption.mark_finished(write.folder, write.id, plan.fingerprint, files)
            write.commit(files, self.mode)
        if forgets:
            progress.delete()


def _recorded(execution: Execution, units: Units, losses: Losses, progress: Progress) -> Iterator[Done]:
    pending: dict[int | None, list[Written]] = defaultdict(list)
    for piece in execution.uncommitted():
        if piece.closes:
            files, lost = pending.pop(piece.unit, []), losses.close_units(piece.closes)
            done = Done(list(piece.closes), units.stamp(piece.closes[0]), files, *lost)
            progress.save(done)
            yield done
        else:
            pending[piece.unit] += sink.listed(piece.fetch())

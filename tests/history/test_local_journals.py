import pytest

from obsray.history.store.files import Folder
from obsray.history.writing import recovery
from obsray.history.writing.local_journals import LocalJournals
from obsray.history.writing.pipeline import Pipeline
from tests.aggregator.histories import Paper


@pytest.mark.parametrize("relay_still_has_it", [False, True])
def test_a_dead_nodes_account_is_closed_only_once_neither_reader_nor_relay_can_repeat_it(
    home, relay_still_has_it
):
    paper = Paper(home)
    node = paper.add_node()
    worker = paper.add_worker(node)
    worker.task(worker)
    worker.die()
    pipeline = Pipeline(Folder(paper.folder.history), paper.id)
    journals = LocalJournals(paper.folder, paper.node_id, pipeline.sequences)
    assert journals.follow_the_dead(()) == []
    (reader,) = journals.follow_the_dead([node])
    recovery.drain(pipeline, [reader], release=False)

    journals.shipped(node, frozenset([worker.id] * relay_still_has_it), last=True)
    journals.forget_shipped()
    assert pipeline.sequences.writers[worker.id].sealed
    reader.release()
    assert journals.follow_the_dead([node]) == []
    assert reader not in list(journals)
    assert (worker.id in pipeline.sequences.writers) == relay_still_has_it
    paper.crash()

"""Runs a read's tasks in this process, so that tests of files need no cluster."""

from obsray.data.blocks import batches, tables
from obsray.data.io.source import ReadRequest
from obsray.data.work.pieces import Sizing

SMALL_BLOCKS = Sizing(
    cpus=2, store_bytes=1 << 30, block_bytes=64 << 10, min_block_bytes=64 << 10, partition_bytes=1 << 20
)


def table_of(dataset, columns=None):
    source = dataset._plan.source
    check = source.file_check()
    found = []
    for work in source.works(ReadRequest(columns, None, 2, False, SMALL_BLOCKS, 0)):
        for chunk in work.source([]):
            if check:
                check(chunk.files[0], chunk.table.schema)
            found.append(chunk.table)
    return tables.concat(found)


def rows_of(dataset):
    return list(batches.to_rows(table_of(dataset)))

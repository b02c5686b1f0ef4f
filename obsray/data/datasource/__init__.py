"""What describes a read or a write, and the classes from which users make their own sources and sinks."""

from obsray.data.datasource.datasink import Datasink, WriteResult
from obsray.data.datasource.datasource import Datasource, ReadTask
from obsray.data.datasource.file_based_datasource import FileBasedDatasource
from obsray.data.datasource.file_datasink import BlockBasedFileDatasink, RowBasedFileDatasink
from obsray.data.datasource.partitioning import (
    HIVE_NULL,
    FileShuffleConfig,
    Partitioning,
    PartitionStyle,
    PathPartitionFilter,
    SaveMode,
)

__all__ = [
    "HIVE_NULL", "BlockBasedFileDatasink", "Datasink", "Datasource", "FileBasedDatasource", "FileShuffleConfig",
    "PartitionStyle", "Partitioning", "PathPartitionFilter", "ReadTask", "RowBasedFileDatasink", "SaveMode",
    "WriteResult",
]  # fmt: skip

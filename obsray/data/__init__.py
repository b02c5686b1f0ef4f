"""Streaming datasets on Arrow blocks, with Ray Data's API. Needs `obsray[data]`."""

from obsray.data import aggregate, checkpoint, datasource, expressions
from obsray.data.compute import ActorPoolStrategy, TaskPoolStrategy
from obsray.data.context import DataContext, ExecutionOptions, ExecutionResources
from obsray.data.dataset import Dataset, MaterializedDataset
from obsray.data.datasource import FileShuffleConfig, SaveMode
from obsray.data.from_api import from_arrow, from_items, from_numpy, from_pandas, range, range_tensor
from obsray.data.grouped_data import GroupedData
from obsray.data.iterator import DataIterator
from obsray.data.read_api import (
    read_binary_files,
    read_csv,
    read_images,
    read_json,
    read_numpy,
    read_parquet,
    read_text,
)
from obsray.data.schema import Schema

__all__ = [
    "ActorPoolStrategy", "DataContext", "DataIterator", "Dataset", "ExecutionOptions", "ExecutionResources",
    "FileShuffleConfig", "GroupedData", "MaterializedDataset", "SaveMode", "Schema", "TaskPoolStrategy",
    "aggregate", "checkpoint", "datasource", "expressions", "from_arrow", "from_items", "from_numpy", "from_pandas",
    "range", "range_tensor", "read_binary_files", "read_csv", "read_images", "read_json", "read_numpy",
    "read_parquet", "read_text",
]  # fmt: skip

from obsray.data import (
    aggregate as aggregate,
    checkpoint as checkpoint,
    context as context,
    dataset as dataset,
    datasource as datasource,
    exceptions as exceptions,
    expressions as expressions,
)
from obsray.data.compute import ActorPoolStrategy as ActorPoolStrategy, TaskPoolStrategy as TaskPoolStrategy
from obsray.data.context import (
    DataContext as DataContext,
    ExecutionOptions as ExecutionOptions,
    ExecutionResources as ExecutionResources,
)
from obsray.data.dataset import Dataset as Dataset, MaterializedDataset as MaterializedDataset
from obsray.data.datasource import FileShuffleConfig as FileShuffleConfig, SaveMode as SaveMode
from obsray.data.from_api import (
    from_arrow as from_arrow,
    from_items as from_items,
    from_numpy as from_numpy,
    from_pandas as from_pandas,
    range as range,
    range_tensor as range_tensor,
)
from obsray.data.grouped_data import GroupedData as GroupedData
from obsray.data.iterator import DataIterator as DataIterator
from obsray.data.read_api import (
    read_binary_files as read_binary_files,
    read_csv as read_csv,
    read_images as read_images,
    read_json as read_json,
    read_numpy as read_numpy,
    read_parquet as read_parquet,
    read_text as read_text,
)
from obsray.data.schema import Schema as Schema

from obsray.data import (
    aggregate as aggregate,
    block as block,
    checkpoint as checkpoint,
    collate_fn as collate_fn,
    context as context,
    dataset as dataset,
    datasource as datasource,
    datatype as datatype,
    exceptions as exceptions,
    expressions as expressions,
    grouped_data as grouped_data,
    preprocessor as preprocessor,
    preprocessors as preprocessors,
    stats as stats,
)
from obsray.data.api.exchanging import MixStoppingCondition as MixStoppingCondition
from obsray.data.compute import ActorPoolStrategy as ActorPoolStrategy, TaskPoolStrategy as TaskPoolStrategy
from obsray.data.context import (
    DataContext as DataContext,
    ExecutionOptions as ExecutionOptions,
    ExecutionResources as ExecutionResources,
)
from obsray.data.dataset import Dataset as Dataset, MaterializedDataset as MaterializedDataset
from obsray.data.datasource import (
    BlockBasedFileDatasink as BlockBasedFileDatasink,
    Datasink as Datasink,
    Datasource as Datasource,
    FileShuffleConfig as FileShuffleConfig,
    ReadTask as ReadTask,
    RowBasedFileDatasink as RowBasedFileDatasink,
    SaveMode as SaveMode,
)
from obsray.data.from_api import (
    from_arrow as from_arrow,
    from_arrow_refs as from_arrow_refs,
    from_blocks as from_blocks,
    from_daft as from_daft,
    from_dask as from_dask,
    from_huggingface as from_huggingface,
    from_items as from_items,
    from_modin as from_modin,
    from_numpy as from_numpy,
    from_numpy_refs as from_numpy_refs,
    from_pandas as from_pandas,
    from_pandas_refs as from_pandas_refs,
    from_tf as from_tf,
    from_torch as from_torch,
    range as range,
    range_tensor as range_tensor,
)
from obsray.data.grouped_data import GroupedData as GroupedData
from obsray.data.iterator import DataIterator as DataIterator
from obsray.data.preprocessor import Preprocessor as Preprocessor
from obsray.data.read_api import (
    read_avro as read_avro,
    read_binary_files as read_binary_files,
    read_csv as read_csv,
    read_images as read_images,
    read_json as read_json,
    read_numpy as read_numpy,
    read_orc as read_orc,
    read_parquet as read_parquet,
    read_text as read_text,
    read_tfrecords as read_tfrecords,
    read_webdataset as read_webdataset,
)
from obsray.data.schema import Schema as Schema
from obsray.data.seeds import RandomSeedConfig as RandomSeedConfig
from obsray.data.stats import DatasetSummary as DatasetSummary
from obsray.data.tables_api import (
    read_datasource as read_datasource,
    read_delta as read_delta,
    read_iceberg as read_iceberg,
    read_lance as read_lance,
    read_sql as read_sql,
)

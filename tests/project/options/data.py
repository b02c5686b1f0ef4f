"""What becomes of each of Ray Data's options. `DataContext`'s own test is in tests/data/test_features.py."""

from obsray import data

_RESOURCES = "num_cpus num_gpus memory resources accelerator_type label_selector fallback_strategy"
_RESOURCES += " runtime_env max_calls"
_FILES = (
    "filesystem partition_filter partitioning include_paths ignore_missing_paths shuffle file_extensions "
    "arrow_open_stream_args"
)
_FUNCTION = "fn_args fn_kwargs fn_constructor_args fn_constructor_kwargs"

INTERNAL = {
    # Both always hold: blocks have just that many rows, and a join's schemas are checked.
    "data.Dataset.repartition": "strict",
    "data.Dataset.join": "validate_schemas partition_size_hint aggregator_ray_remote_args",
    "data.Dataset.split": "locality_hints",
    "data.Dataset.streaming_split": "locality_hints",
    "data.ActorPoolStrategy": "max_num_output_bytes_per_actor max_num_outputs_per_actor max_input_bytes_per_actor",
    "data.checkpoint.CheckpointConfig": "id_column override_backend filter_num_threads write_num_threads",
    "data.ExecutionOptions": "actor_locality_enabled locality_with_output verbose_progress",
    "data.read_json": "lines read_options",
    "data.read_orc": "merge_schema",
    "data.read_parquet": "merge_schema",
    "data.read_sql": "shard_hash_fn",
    "data.read_webdataset": "verbose_open",
}
WORKS = {
    "data.read_*": f"{_RESOURCES} {_FILES} ray_remote_args concurrency override_num_blocks parallelism",
    "data.read_datasource": "compute",
    "data.Dataset.write_*": (
        "filesystem mode try_create_dir arrow_open_stream_args min_rows_per_file max_rows_per_file num_rows_per_file "
        "concurrency ray_remote_args arrow_parquet_args_fn arrow_csv_args_fn arrow_orc_args_fn"
    ),
    "data.Data*.to_tf": (
        "additional_columns prefetch_batches batch_size drop_last local_shuffle_buffer_size local_shuffle_seed "
        "feature_type_spec label_type_spec additional_type_spec"
    ),
    "data.Data*.iter_*": (
        "prefetch_batches batch_size batch_format drop_last local_shuffle_buffer_size local_shuffle_seed dtypes device "
        "collate_fn pin_memory"
    ),
    "data.Dataset.*": f"{_RESOURCES} {_FUNCTION} compute concurrency",
    "data.grouped_data.*": f"{_RESOURCES} {_FUNCTION} compute concurrency",
}
REFUSED = {
    "data.Dataset.*": "ray_remote_args_fn",
    "data.grouped_data.*": "ray_remote_args_fn",
    "data.Dataset.write_*": "filename_provider catalog min_bytes_per_file pandas_json_args_fn tf_schema",
    "data.ActorPoolStrategy": "enable_true_multi_threading max_concurrent_calls_per_actor",
    "data.Dataset.iter_batches": "_collate_fn",
    "data.read_*": "catalog tensor_column_schema include_row_hash skip_paths arrow_open_file_args tf_schema",
    "data.read_delta": "filesystem",
}


def _method(*args, **named):
    return lambda method, **options: method(data.range(1), *args, **named, **options)


def _grouped(*args):
    return lambda method, **options: method(data.range(1).groupby("id"), *args, **options)


CALLS = {
    "data.ActorPoolStrategy": lambda make, **options: make(**options),
    "data.read_datasource": lambda read, **options: read(data.Datasource(), **options),
    "data.read_iceberg": lambda read, **options: read(table_identifier="a.b", **options),
    "data.read_sql": lambda read, **options: read("select 1", dict, **options),
    "data.read_*": lambda read, **options: read("files", **options),
    "data.Dataset.write_numpy": _method("files", column="id"),
    "data.Dataset.write_images": _method("files", "id"),
    "data.Dataset.write_*": _method("files"),
    "data.Dataset.iter_*": _method(),
    "data.Dataset.to_tf": _method("id", "id"),
    "data.Dataset.streaming_train_test_split": _method(0.5),
    "data.DataIterator.to_tf": lambda method, **options: method(
        data.range(1).iterator(), "id", "id", **options
    ),
    "data.DataIterator.*": lambda method, **options: method(data.range(1).iterator(), **options),
    "data.Dataset.add_column": _method("x", abs),
    "data.Dataset.with_column": _method("x", data.expressions.lit(1)),
    "data.Dataset.with_columns": _method({}),
    "data.Dataset.*_columns": _method(["id"]),
    "data.Dataset.shuffle_batches": _method(),
    "data.Dataset.*": _method(abs),
    "data.grouped_data.GroupedData.map_groups": _grouped(abs),
    "data.grouped_data.GroupedData.with_column": _grouped("x", data.expressions.lit(1)),
}

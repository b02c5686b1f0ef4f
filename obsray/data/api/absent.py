"""Methods of Ray's datasets that obsray does not have."""

from typing import NoReturn


class _Absent:
    """Looking it up raises, so `hasattr` tells the truth."""

    def __init__(self, instead: str) -> None:
        self._instead = instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"obsray has no Dataset.{self._name}(). {self._instead}")


def _each(count: int, instead: str) -> list[_Absent]:
    return [_Absent(instead) for _ in range(count)]


class AbsentMethods:
    to_spark, to_mars = _each(2, "Use write_parquet(), and read the files there.")
    write_lance, write_kafka, write_mongo, write_turbopuffer = _each(4, "Write a Datasink for it.")
    write_bigquery, write_clickhouse, write_snowflake = _each(3, "Use write_sql(), or write a Datasink.")
    iter_jax_batches = _Absent("Use iter_batches(), whose numpy arrays JAX takes.")
    iter_tf_batches = _Absent("Use to_tf().")
    to_random_access_dataset = _Absent("Use join() to look up many keys at once.")
    get_stats_summary = _Absent("Use stats(), or obsray.why().")
    iter_internal_ref_bundles = _Absent("Use to_arrow_refs().")
    serialize_lineage, deserialize_lineage, has_serializable_lineage = _each(3, "Pass the dataset itself.")
    get_dataset_id = _Absent("Use the property id.")

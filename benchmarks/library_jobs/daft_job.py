"""Write and read Parquet, with a join, a Python function, a pool of actors, a shuffle and a sort."""

import tempfile

import daft
import numpy as np
import timing


@daft.func
def tax(cents: int) -> int:
    return cents // 5


@daft.cls(max_concurrency=1, cpus=0)
class Namer:
    def __init__(self):
        self.prefix = "region "

    def name(self, region: int) -> str:
        return f"{self.prefix}{region}"


def job():
    daft.set_runner_ray()
    rows = np.arange(200_000)
    with tempfile.TemporaryDirectory() as folder:
        daft.from_pydict({"shop": rows % 101, "cents": rows * 7919 % 10_007}).into_partitions(
            4
        ).write_parquet(folder)
        shops = daft.from_pydict({"shop": list(range(101)), "region": [shop % 5 for shop in range(101)]})
        large = daft.read_parquet(folder).where(daft.col("cents") > 5000).join(shops, on="shop")
        totals = large.with_column("tax", tax(daft.col("cents"))).groupby("region").agg(daft.col("tax").sum())
        return totals.with_column("name", Namer().name(daft.col("region"))).sort("region").to_pydict()


timing.run(job)

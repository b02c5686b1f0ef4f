"""An array, a data frame with a shuffle, and delayed functions."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import timing
from ray.util.dask import enable_dask_on_ray


@dask.delayed
def add(left, right):
    return left + right


def job():
    rows = np.arange(200_000)
    sales = dd.from_pandas(pd.DataFrame({"shop": rows % 101, "cents": rows * 7919 % 10_007}), npartitions=8)
    grid = da.arange(4_000_000, chunks=250_000).reshape(2000, 2000) % 13
    level = list(range(256))
    while len(level) > 1:
        level = [add(*level[first : first + 2]) for first in range(0, len(level), 2)]
    with enable_dask_on_ray():
        return {
            "array": int((grid * grid.T).sum().compute()),
            "frame": int(sales.shuffle("shop").groupby("shop")["cents"].sum().max().compute()),
            "delayed": level[0].compute(),
        }


timing.run(job)

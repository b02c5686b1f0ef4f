"""Read a CSV file, then filter, join, group and sort."""

import os
import tempfile

os.environ["MODIN_ENGINE"] = "ray"

import modin.pandas as pd
import numpy as np
import pandas
import timing


def job():
    rows = np.arange(400_000)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "sales.csv")
        pandas.DataFrame({"shop": rows % 101, "cents": rows * 7919 % 10_007}).to_csv(path, index=False)
        sales = pd.read_csv(path)
        shops = pd.DataFrame({"shop": range(101), "region": [f"r{shop % 5}" for shop in range(101)]})
        large = sales[sales["cents"] > 5000].merge(shops, on="shop")
        large["tax"] = large["cents"].apply(lambda cents: cents // 5)
        return {
            "by_region": {region: int(tax) for region, tax in large.groupby("region")["tax"].sum().items()},
            "dearest": [int(cents) for cents in sales.sort_values("cents")["cents"].tail(3)],
            "shops": int(sales["shop"].nunique()),
        }


timing.run(job)

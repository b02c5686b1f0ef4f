"""A graph of features, with each of its functions as a task."""

import sys

import numpy as np
import pandas as pd
import timing
from hamilton import base, driver
from hamilton.plugins import h_ray


def spend(days: int) -> pd.Series:
    return pd.Series(np.arange(days) * 7919 % 10_007, dtype=float)


def signups(days: int) -> pd.Series:
    return pd.Series(np.arange(days) % 97 + 1)


def weekly_spend(spend: pd.Series) -> pd.Series:
    return spend.rolling(7, min_periods=1).mean()


def cost_of_signup(weekly_spend: pd.Series, signups: pd.Series) -> pd.Series:
    return weekly_spend / signups


def standardised(spend: pd.Series) -> pd.Series:
    return (spend - spend.mean()) / spend.std()


def _job():
    adapter = h_ray.RayGraphAdapter(result_builder=base.PandasDataFrameResult())
    features = driver.Driver({}, sys.modules[__name__], adapter=adapter)
    frame = features.execute(["weekly_spend", "cost_of_signup", "standardised"], inputs={"days": 500_000})
    return frame.abs().mean().round(6).to_dict()


timing.run(_job)

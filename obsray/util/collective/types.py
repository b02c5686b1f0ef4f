"""The values of the `backend` and `op` arguments."""

import enum


class Backend(enum.StrEnum):
    NCCL = "NCCL"
    GLOO = "GLOO"


class ReduceOp(enum.Enum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3

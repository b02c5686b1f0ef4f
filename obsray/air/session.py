"""What a training function or a trial calls, under the older path that FLAML still uses."""

from obsray.train.loop_api import get_checkpoint, get_dataset_shard, report

__all__ = ["get_checkpoint", "get_dataset_shard", "report"]

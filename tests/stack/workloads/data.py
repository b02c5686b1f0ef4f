import time

import obsray.data

REQUIRES = ("numpy",)


def slow(batch):
    time.sleep(0.1)
    return batch


def run():
    # Rates need work, and a loop over it, that span several scrapes.
    for _ in range(2):
        dataset = obsray.data.range(16_000, override_num_blocks=16).map_batches(slow, concurrency=2)
        for _ in dataset.iter_batches(batch_size=None):
            time.sleep(0.1)

"""Count primes in a pool."""

import math

import timing
from ray.util.multiprocessing import Pool


def is_prime(number):
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def job():
    with Pool(2) as pool:
        return {
            "map": sum(pool.map(is_prime, range(200_000))),
            "imap": sum(pool.imap_unordered(is_prime, range(2000))),
            "starmap": pool.starmap(pow, [(2, 10), (3, 4)]),
            "apply": pool.apply_async(divmod, (17, 5)).get(),
        }


timing.run(job)

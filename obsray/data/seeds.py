"""Seeds of the steps that draw random numbers."""

from dataclasses import dataclass, field

from obsray.data import arguments


@dataclass
class RandomSeedConfig:
    """A seed. With `reseed_after_execution`, each execution draws other numbers, in a sequence that the seed fixes."""

    seed: int | None = None
    reseed_after_execution: bool = True


@dataclass
class SeedSequence:
    """The seeds of one step's executions. Only the thread that plans an execution may touch it."""

    first: int
    executions: int = field(default=0, init=False)


Seed = int | SeedSequence | None


def checked(seed: int | RandomSeedConfig | None) -> Seed:
    if not isinstance(seed, RandomSeedConfig):
        return arguments.optional_whole("seed", seed, 0)
    first = arguments.optional_whole("seed", seed.seed, 0)
    return SeedSequence(first) if first is not None and seed.reseed_after_execution else first


def for_execution(seed: Seed, otherwise: int) -> int:
    if isinstance(seed, SeedSequence):
        seed.executions += 1
        return seed.first + ((seed.executions - 1) << 64)
    return otherwise if seed is None else seed

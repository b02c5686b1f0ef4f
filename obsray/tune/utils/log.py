"""Names for the values of `verbose`."""

import enum


class Verbosity(enum.Enum):
    """The first shows nothing. The others all show the table of trials."""

    V0_MINIMAL = 0
    V1_EXPERIMENT = 1
    V2_TRIAL_NORM = 2
    V3_TRIAL_DETAILS = 3

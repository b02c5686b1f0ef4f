from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec

EVENTS = (
    EventSpec("loaf.baking", "RUNNING", "info", "A loaf went into the oven.", {"minutes": "For how long."}),
    EventSpec("loaf.finished", "FINISHED", "info", "A loaf is ready.", final=True),
    EventSpec("loaf.failed", "FAILED", "error", "A loaf cannot be eaten.", final=True),
)
REASONS = (
    ReasonSpec("BURNT", "ending", "The loaf was baked for too long."),
    ReasonSpec("OVERBAKING", "finding", "The loaf will be dry."),
)

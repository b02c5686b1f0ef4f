"""The controller: deciding code (no I/O) and the actor that drives it."""

from obsray.explain.findings.detecting import Detector
from obsray.explain.model import Finding


def too_long(window):
    for loaf in window.events("loaf.baking", seconds=600):
        if (minutes := loaf.attributes["minutes"]) > 45:
            yield Finding(
                key=loaf.label,
                entity="loaf",
                entity_id=loaf.entity_id,
                label=loaf.label,
                since=loaf.time,
                summary=f"The loaf {loaf.label} is set to bake for {minutes} minutes.",
                advice="Take it out sooner.",
                evidence={"minutes": minutes},
            )


DETECTORS = [Detector("OVERBAKING", "loaves that bake too long", too_long, entity="loaf")]

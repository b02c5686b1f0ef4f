from obsray.explain.model import Diagnosis


def loaf(record, evidence):
    burnt = record.reason == "BURNT"
    summary = f"The loaf {record.label} was baked for {record.attributes['minutes']} minutes."
    return Diagnosis(summary, advice="Bake it for an hour at most." if burnt else "", trouble=burnt)


EXPLAINERS = {"loaf": loaf}

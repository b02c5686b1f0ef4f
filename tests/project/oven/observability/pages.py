from obsray.explain.pages.blocks import Ref, State, Table
from obsray.explain.pages.page import Page


def loaves(view):
    rows = [
        [Ref("loaf", loaf.entity_id, loaf.label), State(loaf.state)] for loaf in view.evidence.records("loaf")
    ]
    return [Table("Loaves", ["Loaf", "State"], rows)]


PAGES = [Page("/oven", "Oven", loaves, entities=("loaf",))]

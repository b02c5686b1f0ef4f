"""What code and processes consume: flame graphs, the busiest processes, and stored objects by call site."""

from obsray.dashboard import usage
from obsray.explain import profile_subjects, wording
from obsray.explain.pages.blocks import (
    Block,
    Duration,
    Field,
    Filters,
    Flame,
    Heading,
    Href,
    Ref,
    Size,
    Table,
    Text,
)  # fmt: skip
from obsray.explain.pages.page import Page, View, url
from obsray.explain.profiles import samples, stored_objects, usage as measured
from obsray.explain.profiles.model import Profile

_MOST_HOLDERS = 5
_ENTITY_OF = {"driver": "job"}


def profile_of(view: View) -> Profile:
    scope = profile_subjects.scope_of(view.query.get("of"), view.evidence, view.query.get("job"))
    since, until = view.number("from"), view.number("to")
    return samples.read(scope, view.evidence, since=since, until=until, all_frames="all" in view.query)


def flame_graph(view: View) -> list[Block]:
    profile = profile_of(view)
    frames = [
        Href("your code", view.but(all=None), "all" not in view.query),
        Href("with obsray's own frames", view.but(all=1), "all" in view.query),
    ]
    kept = {name: view.query[name] for name in ("all", "from", "to") if name in view.query}
    form = Filters([Field("of", "an id or a label"), Field("job", "job")], frames, kept)
    if not profile.spent:
        absent = "It has no samples. Very short work may get none, and with OBSRAY_PROFILING=0 nothing does."
        return [Heading(profile.title, "profile of"), form, Text("", absent)]
    rows = [
        [
            each.function, f"{each.file}:{each.line}" * bool(each.file),
            Duration(each.self_seconds * 1e9), Duration(each.total_seconds * 1e9),
            Duration(each.cpu_seconds * 1e9), Duration(each.waiting_seconds * 1e9),
        ]
        for each in profile.functions()
    ]  # fmt: skip
    download = Href("Download for pprof", url("/profile.pprof", **view.query))
    columns = ["Function", "Place", "Own time", "With what it calls", "On CPU", "Waiting"]
    return [
        Heading(profile.title, "profile of"),
        form,
        Flame(profile, [download]),
        Table("Functions", columns, rows),
    ]


def _top(view: View) -> Table:
    moment = None if view.evidence.live else measured.busiest(view.history)
    found = view.settled(
        "top", lambda: measured.top(view.evidence if moment is None else view.evidence.at(moment))
    )
    rows = [
        [
            Ref(_ENTITY_OF.get(each.entity, each.entity), each.entity_id, each.label), each.entity, each.cpu,
            each.cpus_reserved, Size(each.memory_bytes), None if each.gpu is None else f"{each.gpu:.0%}",
            Size(each.gpu_memory_bytes), Size(each.read_bytes_per_second), Size(each.write_bytes_per_second),
            Ref("node", each.node_id), each.pid and str(each.pid),
        ]
        for each in found
    ]  # fmt: skip
    columns = [
        "Running", "Kind", "CPUs used", "CPUs reserved", "Memory", "GPU", "GPU memory", "Read a second",
        "Written a second", "Node", "Pid",
    ]  # fmt: skip
    note = "" if moment is None else "The cluster has ended. This is its busiest moment."
    return Table("Processes", columns, rows, "Nothing runs.", [Href("Every worker", "/workers")], note)


def _call_sites(view: View) -> Table:
    then = stored_objects.moment(view.evidence, None)
    rows = [
        [
            site.call_site or "(not recorded)", Size(site.bytes), site.objects, Duration(then.now - site.oldest),
            [
                *(Ref(_ENTITY_OF.get(h.entity, h.entity), h.entity_id, h.label) for h in site.holders[:_MOST_HOLDERS]),
                *([f"and {len(site.holders) - _MOST_HOLDERS} more"] if site.holders[_MOST_HOLDERS:] else []),
            ],
        ]
        for site in stored_objects.call_sites(then)
    ]  # fmt: skip
    note = "" if then.as_of is None else "The cluster has ended. This is when its stores were fullest."
    empty = f"No object is stored. Values of up to {wording.size(100 << 10)} stay in their owner's memory."
    columns = ["Call site", "Size", "Objects", "Oldest", "Held by"]
    return Table(
        "Stored objects by call site", columns, rows, empty, [Href("Every object", "/objects")], note
    )


def resources(view: View) -> list[Block]:
    return [
        Heading("Usage", beside=view.windows()),
        *usage.process_charts(view, view.period(), "label"),
        _top(view),
        view.settled("call sites", lambda: _call_sites(view)),
    ]


PAGES = [
    Page("/usage", "Usage", resources, place=10),
    Page("/profile", "Profile", flame_graph, place=11, refreshes=False),
]

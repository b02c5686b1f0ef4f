from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from obsray.base import formatting
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import note, print_rows, print_table
from obsray.explain import wording
from obsray.explain.evidence import Evidence
from obsray.history.model import iso
from obsray.history.times import clock, parse_time

if TYPE_CHECKING:
    from obsray.explain.profiles.stored_objects import Holder


def command(
    at: Annotated[str | None, typer.Option(metavar="TIME", help="As it was then, such as 10m.")] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Group stored objects by the line that made them, and say who holds them."""
    from obsray.explain.profiles import stored_objects

    moment = None if at is None else parse_time(at)
    evidence = stored_objects.moment(Evidence(open_history(cluster, address)), moment)
    if moment is None and evidence.as_of is not None:
        when = clock(evidence.as_of, with_date=True)
        note(f"The cluster has ended. This is when its stores were fullest, {when}; --at shows another time.")
    sites = stored_objects.call_sites(evidence)
    if format is not Format.table:
        rows = ({**msgspec.to_builtins(site), "oldest": iso(site.oldest)} for site in sites)
        print_rows(rows, format, stored_objects.CallSite.__struct_fields__)
    elif not sites:
        note(
            "No object is stored. Values of up to 100 KiB stay in their owner's memory, which `obsray top` shows."
        )
    else:
        print_table(
            ["SIZE", "OBJECTS", "OLDEST", "CALL SITE", "HELD BY"],
            (
                [
                    formatting.size(site.bytes), f"{site.objects:,}", formatting.duration(evidence.now - site.oldest),
                    "/".join((site.call_site or "(not recorded)").split("/")[-2:]),
                    wording.listing(map(_holder, site.holders), 3),
                ]
                for site in sites
            ),
        )  # fmt: skip


def _holder(holder: "Holder") -> str:
    return f"{wording.named(holder)}{' as owner' * holder.owner}"

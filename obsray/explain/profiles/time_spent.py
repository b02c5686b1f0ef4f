"""What `why` says of where the time went."""

from obsray.base import formatting
from obsray.explain import wording
from obsray.explain.answers import Explanation
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Link, Section
from obsray.explain.profiles import samples, scope, stacks

_WORTH_TELLING_SECONDS = 0.1
_MOST_FUNCTIONS = 5
_LATELY = 5 * 10**9
_TOO_WIDE = ("node", "worker", *scope.WITHOUT_CODE)


def add_to(answer: Explanation, subject: Record, evidence: Evidence) -> None:
    """For the subject, and for a task at the root of the chain, such as the one that it waited for."""
    first, root = answer.chain[0], answer.chain[-1]
    _add(answer, first, subject, evidence)
    answer.summary = first.summary
    if root is not first and not root.trouble and (task := evidence.record(root.entity_id, "task")):
        _add(answer, root, task, evidence)


def _add(answer: Explanation, link: Link, record: Record, evidence: Evidence) -> None:
    if record.entity in _TOO_WIDE or record.state == "PENDING":
        return
    within = scope.of(record, evidence)._replace(attempt=record.attempt if record.entity == "task" else None)
    profile = samples.read(within, evidence)
    if profile.seconds < _WORTH_TELLING_SECONDS:
        return
    rows = [
        [
            stacks.describe(each.stack[0]).replace("`", ""), f"{each.seconds / profile.seconds:.0%}",
            *map(formatting.seconds, (each.seconds, each.cpu_seconds, each.waiting_seconds)),
        ]
        for each in profile.by_users_function()[:_MOST_FUNCTIONS]
    ]  # fmt: skip
    title = f"Where the code of {wording.named(record)} spent its time"
    answer.sections.append(Section(title, ["function", "share", "time", "on CPU", "waiting"], rows))
    if not link.trouble:
        link.summary = wording.paragraph(link.summary, f"Its code spent {profile.summary()}.")
        if (
            record.entity == "task"
            and record.open
            and (seen := samples.sightings(evidence, evidence.now - _LATELY, within))
        ):
            link.summary += (
                f" It was last seen in {stacks.describe(stacks.users_frame(seen[-1].spent.stack))}."
            )

"""What differs between two versions of an application."""

from collections.abc import Iterator, Sequence

import msgspec

from obsray.serve.spec import ApplicationSpec, DeploymentSpec


def keep_unchanged(spec: ApplicationSpec, running: Sequence[ApplicationSpec]) -> ApplicationSpec:
    """Give each deployment whose code already runs that code's version, so that its replicas stay."""

    def kept(new: DeploymentSpec) -> DeploymentSpec:
        for app in running:
            if (old := app.deployment(new.name)) and set(old.fingerprints) & set(new.fingerprints):
                return msgspec.structs.replace(new, version=old.version)
        return new

    return msgspec.structs.replace(spec, deployments=[kept(each) for each in spec.deployments])


def describe(old: ApplicationSpec | None, new: ApplicationSpec) -> list[str]:
    """A phrase for each change. Arguments, `user_config` and environments may hold secrets, and are not quoted."""
    found = []
    for spec in new.deployments:
        if old is None or (before := old.deployment(spec.name)) is None:
            found.append(f"{spec.name}: added")
        elif differences := ", ".join(_of_deployment(before, spec)):
            found.append(f"{spec.name}: {differences}")
    if old is not None:
        found += [f"{spec.name}: removed" for spec in old.deployments if not new.deployment(spec.name)]
        found += _of_fields(old, new, ("ingress", "route_prefix", "external_scaler_enabled", "source"))
        found += ["autoscaling_policy"] if old.policy != new.policy else []
    return found


def _of_deployment(old: DeploymentSpec, new: DeploymentSpec) -> Iterator[str]:
    if old.version != new.version:
        yield "new replicas"
    if old.user_config_digest != new.user_config_digest:
        yield "user_config"
    if old.policy != new.policy:
        yield "autoscaling policy"
    yield from _of_fields(old.options, new.options, old.options.__struct_fields__)


def _of_fields(old: object, new: object, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        before, after = getattr(old, name), getattr(new, name)
        if before != after:
            plain = all(isinstance(value, str | int | float | None) for value in (before, after))
            yield f"{name} from {before} to {after}" if plain else name

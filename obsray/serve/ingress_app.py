"""`@serve.ingress`: a FastAPI application, or any ASGI one, in front of a deployment."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from obsray.base import signatures
from obsray.serve import context

C = TypeVar("C", bound=type)

_BUILDER = "__serve_build_asgi_app__"


def ingress(app: Any = None) -> Callable[[C], C]:
    """Serve a class's HTTP requests with `app`, whose routes may be methods of that class.

    `app` may also be a function without arguments that builds the application in each replica.
    """
    if inspect.isclass(app):
        raise TypeError("Write @serve.ingress(app), with the FastAPI application as its argument.")
    builds = inspect.isfunction(app) and not signatures.signature(app).parameters

    def decorate(cls: C) -> C:
        if not inspect.isclass(cls):
            raise ValueError("@serve.ingress works on a class, and goes below @serve.deployment.")
        if app is None:
            if not hasattr(cls, _BUILDER):
                raise ValueError(f"@serve.ingress needs an application, or a class with a {_BUILDER} method.")
            return cls
        if not builds and hasattr(app, "dependency_overrides"):
            _bind_routes(app, cls)
        namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace[_BUILDER] = lambda self: app() if builds else app
        metaclass: Any = type(cls)
        return metaclass(cls.__name__, (cls,), namespace)  # type: ignore[no-any-return]

    return decorate


def app_of(instance: Any) -> Any:
    return getattr(instance, _BUILDER)() if hasattr(type(instance), _BUILDER) else None


async def _instance() -> Any:
    return context.get_replica_context().servable_object


def _walk(routes: Iterable[Any]) -> Iterator[Any]:
    for route in routes:
        if (included := getattr(route, "original_router", None)) is not None:
            yield from _walk(included.routes)
        elif hasattr(route, "dependant"):
            yield route


def _bind_routes(app: Any, cls: type) -> None:
    """FastAPI took `self` for a query parameter. Make it a dependency, and have those routes read again."""
    from fastapi import Depends

    owners = {base.__qualname__ for base in cls.__mro__}
    for route in _walk(app.routes):
        endpoint = route.endpoint
        if not inspect.isfunction(endpoint):
            continue
        # Names that only annotations use do not travel with a pickled function.
        signature = signatures.resolved_signature(endpoint)
        parameters = list(signature.parameters.values())
        is_method = (
            endpoint.__qualname__.rpartition(".")[0] in owners
            and inspect.isfunction(inspect.getattr_static(cls, endpoint.__name__, endpoint))
            and bool(parameters)
        )
        if is_method:
            rest = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters[1:]]
            signature = signature.replace(
                parameters=[parameters[0].replace(default=Depends(_instance)), *rest]
            )
        endpoint.__signature__ = signature  # type: ignore[attr-defined]
        if is_method:
            _reread(route, app)


def _reread(route: Any, app: Any) -> None:
    names = signatures.signature(type(route).__init__).parameters
    options = {name: getattr(route, name) for name in names if name != "self" and hasattr(route, name)}
    if "dependency_overrides_provider" in names:
        options.setdefault("dependency_overrides_provider", app)
    if getattr(route, "stream_item_type", None) is not None:
        options.pop("response_model", None)
    type(route).__init__(route, **options)

"""`@serve.deployment`, and the applications that `bind` makes of deployments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, overload

import starlette.requests  # noqa: F401  (for programs that import `starlette` after `serve`: see __init__.py)

from obsray.serve import config
from obsray.serve.config import DeploymentOptions


class Application:
    """A deployment with its constructor's arguments. Applications among those become handles."""

    def __init__(self, deployment: "Deployment", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.deployment = deployment
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        return f"Application({self.deployment.name})"


class Deployment:
    """A class or function with its options. Each option can be read as an attribute."""

    def __init__(self, func_or_class: Any, name: str | None, given: Mapping[str, Any]) -> None:
        if not (inspect.isclass(func_or_class) or inspect.isfunction(func_or_class)):
            raise TypeError(f"@serve.deployment works on a class or a function, not {func_or_class!r}.")
        self.func_or_class = func_or_class
        self.name = config.check_name(func_or_class.__name__ if name is None else name, "a deployment")
        if "route_prefix" in given:
            raise ValueError("route_prefix belongs to an application: give it to serve.run().")
        self.given = dict(given)
        self.checked: DeploymentOptions = config.deployment_options(given, f"Deployment {self.name!r}")

    def options(self, func_or_class: Any = None, name: str | None = None, **changes: Any) -> "Deployment":
        """A copy with some options changed."""
        definition = func_or_class or self.func_or_class
        return Deployment(
            definition, self.name if name is None else name, config.override(self.given, changes)
        )

    def bind(self, *args: Any, **kwargs: Any) -> Application:
        if (args or kwargs) and not inspect.isclass(self.func_or_class):
            raise TypeError(f"{self.name} is a function, so it has no constructor to bind arguments to.")
        return Application(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in DeploymentOptions.__struct_fields__:
            return getattr(self.checked, name)
        raise AttributeError(
            f"A Deployment has no attribute {name!r}. Run it, and call its methods on the handle."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"A deployment cannot be called directly. Use serve.run({self.name}.bind(...)).")

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"


@overload
def deployment(_func_or_class: Callable[..., Any], name: str | None = None, **options: Any) -> Deployment: ...
@overload
def deployment(*, name: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], Deployment]: ...
def deployment(_func_or_class: Any = None, name: str | None = None, **options: Any) -> Any:
    """Make a class or a function deployable. The options are the fields of `config.DeploymentOptions`."""
    if _func_or_class is None:
        return lambda definition: Deployment(definition, name, options)
    return Deployment(_func_or_class, name, options)

"""The decorator that gives a public call the command line's reading of values, and its help."""

from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from inspect import Parameter, cleandoc, signature
from typing import Any, ParamSpec, TypeVar, get_args

from tilecast.errors import MAX_SIZE, InputError, named, respelled
from tilecast.hw_profiles.reading import is_path
from tilecast.model.inputs import ARGUMENTS, INPUTS
from tilecast.model.inputs.forms import LENGTH, WHOLE
from tilecast.model.result import Result

REQUIRED = Parameter.empty

Keywords = ParamSpec("Keywords")
Answer = TypeVar("Answer", bound=Result)


def declared(
    *lists: str, **own_defaults: Any
) -> Callable[[Callable[Keywords, Answer]], Callable[Keywords, Answer]]:
    """The call gets typed values and no None, and its result remembers the question.

    The keywords in `lists` take several values, and reach it as lists.
    """

    def decorate(call: Callable[..., Answer]) -> Callable[..., Answer]:
        parameters = _parameters(call, own_defaults)
        counts = {name for name in parameters if ARGUMENTS[name].form is WHOLE and name not in lists}
        takes_model = "model" in parameters

        @wraps(call)
        def reading(*first: Any, **given: Any) -> Answer:
            if len(first) > takes_model or (first and "model" in given):
                raise TypeError(f"{call.__name__}() takes each input once, and all but a model by keyword")
            arguments = dict(own_defaults)
            for name, value in ({"model": first[0], **given} if first else given).items():
                if name not in parameters:
                    raise TypeError(f"{call.__name__}() got an unexpected keyword argument {name!r}")
                if type(value) is bool or (
                    type(value) is str and not is_path(value) and name != "block_mask"
                ):
                    value = _remembered(name, value, name in lists)  # calls in a loop repeat their words
                elif type(value) is not int or not 0 < value <= MAX_SIZE or name not in counts:
                    value = _taken(name, value, name in lists)
                if type(value) is str and ARGUMENTS[name].form is LENGTH and "rate" not in parameters:
                    raise InputError(f"`{name}` must be one number here; simulate takes a distribution")
                if value is not None:
                    arguments[name] = value
                elif parameters[name].default is REQUIRED:
                    raise InputError(f"`{name}` has no default, so give it a value")
            return call(**arguments).answering(reading, arguments)

        vars(reading)["__signature__"] = signature(call).replace(parameters=list(parameters.values()))
        reading.__doc__ = "\n".join([cleandoc(call.__doc__ or ""), "", *map(_help, parameters.values())])
        return reading

    return decorate


def defaults_of(call: Callable[..., Any]) -> dict[str, Any]:
    """The inputs that a call takes beside its GPU, each with the default in its signature or REQUIRED."""
    parameters = _parameters(call, {})
    return {name: parameters[name].default for name in INPUTS if name in parameters}


def _taken(name: str, given: Any, several: bool) -> Any:
    one = ARGUMENTS[name]
    try:
        taken = one.take_all(given) if several else one.take(given)
    except InputError as error:
        raise named(name, error) from None
    if several:
        return [one.checked(value) for value in taken if value is not None] or None
    return taken if taken is None else one.checked(taken)


_remembered = lru_cache(maxsize=256)(_taken)


def _parameters(call: Callable[..., Any], own_defaults: dict[str, Any]) -> dict[str, Parameter]:
    """With `**options: Unpack[a TypedDict]` spelt out."""
    parameters = dict(signature(call).parameters)
    if options := parameters.pop("options", None):
        for name, hint in get_args(options.annotation)[0].__annotations__.items():
            parameters[name] = Parameter(
                name, Parameter.KEYWORD_ONLY, default=own_defaults.get(name), annotation=hint
            )
    return parameters


def _help(one: Parameter) -> str:
    default = None if one.default is REQUIRED else one.default
    return f"{one.name}: {respelled(ARGUMENTS[one.name].described(default), str)}"


def among(options: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a TypedDict of options declares."""
    return {name: value for name, value in given.items() if name in options.__annotations__}

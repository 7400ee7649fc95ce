"""Turns a function into a tool that the model can call."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model

from swift_omni_grpo.errors import ConfigError, ToolError
from swift_omni_grpo.utils.wording import shorten

Function = TypeVar("Function", bound=Callable[..., Any])
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


@dataclass(frozen=True)
class Tool:
    """A named function. The model gives its ordinary parameters, and the row's columns fill the keyword-only ones."""

    name: str
    function: Callable[..., Any]
    parameters: type[BaseModel]

    @classmethod
    def of(cls, function: Callable[..., Any], name: str | None = None) -> "Tool":
        """Return the tool that a function's signature and docstring describe, or raise ConfigError."""
        name = name or function.__name__
        if not inspect.getdoc(function):
            raise ConfigError(f"The tool {name} has no docstring. Write one: it tells the model what the tool does.")
        given = [p for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        try:
            types = get_type_hints(function, include_extras=True)
            fields: Any = {p.name: (types.get(p.name, Any), ... if p.default is p.empty else p.default) for p in given}
            parameters: Any = create_model(name, __config__=_STRICT, **fields)
            _schema(parameters)
        except (NameError, PydanticUserError) as error:
            raise ConfigError(
                f"The model cannot give the arguments of the tool {name}: {shorten(error, 200)} Use types that JSON "
                "has, such as str, float and list[int]. Put a parameter that takes a row's column after a `*`."
            ) from error
        return cls(name, function, parameters)

    @property
    def columns(self) -> dict[str, bool]:
        """Return the columns that the function takes, and whether it requires each."""
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}

    def description(self) -> dict[str, Any]:
        """Return the tool's JSON schema, in the form that ms-swift's `tools` column has."""
        return {"name": self.name, "description": inspect.getdoc(self.function), "parameters": _schema(self.parameters)}

    def validate(self, arguments: str) -> dict[str, Any]:
        """Return the model's JSON `arguments` as the function's types, or raise ToolError."""
        try:
            return dict(self.parameters.model_validate_json(arguments))
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, one['loc'])) or 'arguments'}: {one['msg']}" for one in error.errors()[:3]]
            raise ToolError("; ".join(problems) + ".") from None

    def columns_from(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row's values for the function's keyword-only parameters, or raise ConfigError."""
        if absent := [name for name, required in self.columns.items() if required and name not in row]:
            raise ConfigError(
                f"The tool {self.name} needs the column {absent[0]!r}, which this row lacks. Add it, or give the "
                "parameter a default. A scheduler on the server gets columns with --vllm_server_pass_dataset true."
            )
        return {name: row[name] for name in self.columns if name in row}


@functools.cache  # every request of every rollout asks
def _schema(parameters: type[BaseModel]) -> dict[str, Any]:
    schema = {key: value for key, value in parameters.model_json_schema().items() if key != "title"}
    for one in schema["properties"].values():
        one.pop("title", None)
    return schema


registered: dict[str, Tool] = {}


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(function: str | None = None, /, *, name: str | None = None) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, *, name: str | None = None) -> Any:
    """Register `function(argument, ..., *, column, ...)` as a tool, under its own name or under `name`.

    The function comes back unchanged. Defining a name again replaces the tool, as a notebook needs.
    """
    if not callable(function):
        return functools.partial(tool, name=name or function)
    entry = Tool.of(function, name)
    registered[entry.name] = entry
    return function

"""Turn a command's implementation into a public function that takes its options as keywords."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Protocol, get_args, overload

from hf_coreset.console import silence_libraries
from hf_coreset.option_parsing import parse_options, warn_about_ineffective_options
from hf_coreset.options import Options
from hf_coreset.storage import wrap_disk_full_errors


@dataclass(frozen=True)
class CommandResult[Value]:
    """A Python caller gets `build_value()`. The command line skips that work, and suggests `next_command`."""

    build_value: Callable[[], Value]
    next_command: Sequence[Any] = ()


class CommandDecorator[**Keywords, Parsed: Options](Protocol):
    """Tells type checkers that the `options` parameter is replaced by the fields of its class."""

    @overload
    def __call__[First, Value](
        self, implementation: Callable[[First, Parsed], CommandResult[Value]]
    ) -> Callable[Concatenate[First, Keywords], Value]: ...
    @overload
    def __call__[First, Second, Value](
        self, implementation: Callable[[First, Second, Parsed], CommandResult[Value]]
    ) -> Callable[Concatenate[First, Second, Keywords], Value]: ...


def define_command[**Keywords, Parsed: Options](
    options_class: Callable[Keywords, Parsed], positional_options: Sequence[str] = ()
) -> CommandDecorator[Keywords, Parsed]:
    """Turn `implementation(*arguments, options)` into `command(*arguments, **options)`.

    The command line calls `command.execute`, which takes the same arguments and returns the `CommandResult`.
    """
    model: Any = options_class

    def decorate_implementation(implementation: Any) -> Any:
        parameters = list(inspect.signature(implementation).parameters.values())[:-1]
        required_names = [parameter.name for parameter in parameters]
        option_names = sorted(model.model_fields, key=lambda name: (name not in positional_options, name))
        for name in option_names:
            passing = inspect.Parameter.KEYWORD_ONLY if name not in positional_options else parameters[0].kind
            parameters.append(inspect.Parameter(name, passing, default=model.model_fields[name].default))
        value_type = get_args(implementation.__annotations__["return"])[0]
        signature = inspect.Signature(parameters, return_annotation=value_type)

        def execute_command(*args: Any, **kwargs: Any) -> CommandResult[Any]:
            # `parse_options` explains an unknown keyword better than `bind` would.
            declared_kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
            values = kwargs | signature.bind(*args, **declared_kwargs).arguments
            arguments = [values.pop(name) for name in required_names]
            options = parse_options(model, values)
            warn_about_ineffective_options(options)
            with silence_libraries(), wrap_disk_full_errors():
                return implementation(*arguments, options)

        @functools.wraps(implementation)
        def call_command(*args: Any, **kwargs: Any) -> Any:
            result = execute_command(*args, **kwargs)
            with silence_libraries():
                return result.build_value()

        option_lines = "\n".join(f"    {name}: {model.model_fields[name].description}" for name in option_names)
        call_command.__doc__ = f"{inspect.getdoc(implementation)}\n\nOptions:\n{option_lines}"
        vars(call_command).update(__signature__=signature, execute=execute_command)
        return call_command

    return decorate_implementation

"""Lets `torch.fx` trace through a model that calls the public functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy

Function = TypeVar("Function", bound=Callable[..., Any])


def fx_leaf(function: Function) -> Function:
    """Records a call as one node. The argument checks need real shapes, which FX does not have."""

    @functools.wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Proxy):
                return argument.tracer.create_proxy("call_function", leaf, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, leaf)

"""The dispatch mode through which the recorder sees a script's operators."""

from __future__ import annotations

from typing import Any, Callable

from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.modes import put_modes_on, take_modes_off


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, args, kwargs or {})

    def put(self, depth: int | None) -> int | None:
        """Put the mode above so many others unless it is there, or with None take it away.

        Return where it was. It begins under any others, since the script will pop those again.
        """
        modes = take_modes_off()
        was = next((place for place, mode in enumerate(modes) if isinstance(mode, Mode)), None)
        if depth is None and was is not None:
            del modes[was]
        elif depth is not None and was is None:
            modes.insert(depth, self)
        put_modes_on(modes)
        return was

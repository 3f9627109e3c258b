"""A flag that is on within a block, for one thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch_backprop.core.interrupts import with_attribute


class Switch(threading.local):
    is_on = False

    def around(self, function: Callable[..., Any], *args: Any) -> Any:
        return with_attribute(self, "is_on", True, function, *args)

    @contextlib.contextmanager
    def turned_on(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before

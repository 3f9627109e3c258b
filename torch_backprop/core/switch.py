"""A flag that is on within a block, for one thread."""

import contextlib
import threading
from collections.abc import Iterator


class Switch(threading.local):
    is_on = False

    @contextlib.contextmanager
    def turned_on(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before

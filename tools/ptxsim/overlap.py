"""Checks programmatic dependent launch, by which a kernel starts before the previous one ends.

The emulator still runs launches one after another, so it finds these races from records, one for
each allocation. Until a block has executed `griddepcontrol.wait`, every launch since the last
ordinary one may still be running.
"""

from ptxsim.memory import Fault

Span = tuple[int, int]
"""Holds the first address of an allocation, and the address after its last byte."""


class LaunchOverlap:
    def __init__(self) -> None:
        self._earlier: dict[Span, bool] = {}
        """Says, for each allocation that unfinished launches have used, if they wrote to it."""
        self._current: dict[Span, bool] = {}
        self._is_dependent = self._block_has_waited = self._launch_has_waited = False

    def begin_launch(self, is_dependent: bool) -> None:
        # A launch that never waits may end first, and then waiting for it covers no earlier one.
        if is_dependent and self._is_dependent and not self._launch_has_waited:
            raise Fault("race: the previous launch started early, and never waited for its own")
        for span, wrote in self._current.items():
            self._earlier[span] = wrote or self._earlier.get(span, False)
        if not is_dependent:
            self._earlier = {}
        self._current, self._is_dependent, self._launch_has_waited = {}, is_dependent, False

    def begin_block(self) -> None:
        self._block_has_waited = False

    def wait(self) -> None:
        self._block_has_waited = self._launch_has_waited = True

    def use(self, span: Span, writes: bool) -> None:
        """Records an access by the current block, and raises `Fault` if it comes too early."""
        self._current[span] = writes or self._current.get(span, False)
        if self._block_has_waited:
            return
        for (start, end), wrote in self._earlier.items():
            if start < span[1] and span[0] < end and (writes or wrote):
                raise Fault("race with an earlier launch, before griddepcontrol.wait")

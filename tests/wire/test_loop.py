import contextlib
import select

from obsray.wire.loop import Loop


def test_a_loop_that_another_drives_asks_for_a_step_whenever_work_is_left():
    """A wake-up that comes just before the step reads the descriptor must not silence the next one."""
    done = []

    class WokenAsItWakes(Loop):
        def _on_wake(self, mask):
            if not done:
                self.soon(self.soon, done.append, "second")
            super()._on_wake(mask)

    with contextlib.closing(WokenAsItWakes()) as loop:
        loop.soon(done.append, "first")
        for _ in range(3):
            if select.select([loop], [], [], 0)[0]:
                loop.step(block=False)
    assert done[:2] == ["first", "second"]

"""An event loop in virtual time, with no threads."""

import asyncio
import functools
import inspect
import selectors
from unittest import mock


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps over every wait, and it stops when no task can ever go on."""

    def __init__(self, now):
        self.now, selector = now, selectors.DefaultSelector()

        def skip(timeout):
            if timeout is None:
                self.stop()
            self.now += timeout or 0
            return []

        selector.select = skip
        super().__init__(selector)
        # What a killed process leaves undone is no news.
        self.set_exception_handler(lambda *_: None)

    def time(self):
        return self.now

    def run_in_executor(self, executor, func, *args):
        """Pulumi's SDK calls its monitor this way, so the monitor's methods may be coroutines."""
        result = func(*args)
        if inspect.isawaitable(result):
            return self.create_task(result)
        done = self.create_future()
        done.set_result(result)
        return done

    def run_until_idle(self, work):
        """Returns the task, which is not done if it waits for what will never come."""
        task = self.create_task(work)
        with mock.patch("time.monotonic", self.time):
            self.run_forever()
        return task

    def end_tasks(self):
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.call_soon(self.stop)
            self.run_forever()


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        with asyncio.Runner(loop_factory=lambda: VirtualLoop(0)) as runner:
            runner.run(test(*arguments, **named))

    return run

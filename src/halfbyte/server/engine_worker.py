"""The main program of the engine's process, which `runtime.supervisor` runs.

The engine has an interpreter to itself because every native call takes the interpreter's lock back
when it returns: beside a thread that is busy with HTTP, a step would mostly wait.
"""

import os
import pickle
import socket
import sys
import threading
import traceback
from dataclasses import replace
from functools import cache
from queue import SimpleQueue
from typing import Any, NoReturn

from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Update
from halfbyte.errors import CheckpointError, EngineError, HalfbyteError, SettingError
from halfbyte.frontend.driver import Driver, probe_device
from halfbyte.frontend.startup import start_engine
from halfbyte.machine import free_memory
from halfbyte.options import Settings
from halfbyte.runtime.draft_model import plan_draft
from halfbyte.runtime.memory import MemoryLimits
from halfbyte.runtime.startup import open_checkpoint
from halfbyte.server.channel import (
    AdapterLoaded,
    LoadAdapter,
    Orders,
    Start,
    StepReport,
    UnloadAdapter,
    frame,
    unpack,
)
from halfbyte.server.log import configure_logging


class _ServerLink:
    """The engine's end of the two socket pairs that `channel` describes."""

    def __init__(self, orders: int, reports: int) -> None:
        self._orders, self._reports = socket.socket(fileno=orders), socket.socket(fileno=reports)
        for end in (self._orders, self._reports):
            end.set_inheritable(False)  # the server learns of our death by their closing
        self._unread: SimpleQueue[Any] = SimpleQueue()
        self._sending = threading.Lock()
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def has_message(self) -> bool:
        return not self._unread.empty()

    def receive(self) -> Any:
        return self._unread.get()

    def send(self, message: object) -> None:
        with self._sending:
            self._reports.sendall(frame(message))

    def give_up(self, error: Exception) -> NoReturn:
        """Tells the server why the engine cannot go on, and exits. Any thread may call it."""
        try:
            self.send(error)
        finally:
            os._exit(1)

    def _keep_reading(self) -> None:
        """Queues the server's messages, and exits when its end closes, however the server ends."""
        try:
            while True:
                self._unread.put(unpack(self._orders))
        except ConnectionError:
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)


def _load(channel: _ServerLink) -> Engine:
    start: Start = channel.receive()
    configure_logging(start.log_level, start.log_format)
    plan = open_checkpoint(_within_share(start))
    channel.send(None)
    settings, text = _within_share(start), cache(channel.receive)
    draft = plan_draft(settings, plan)
    engine = start_engine(settings, plan, draft, lambda: pickle.loads(text()), channel.give_up)
    text()  # it comes before any order
    channel.send(engine.capacity)
    return engine


def _within_share(start: Start) -> Settings:
    """Returns settings that take only this engine's share of the memory that is free now."""
    if start.memory_share is None:
        return start.settings
    usable = start.settings.memory_utilization or MemoryLimits.memory_fraction
    ours = min(1, start.memory_share / max(free_memory(), 1))
    return replace(start.settings, memory_utilization=usable * ours)


def _run(engine: Engine, channel: _ServerLink) -> None:
    def report(updates: list[Update]) -> None:
        if any(isinstance(update.error, EngineError) for update in updates):
            probe_device(engine)  # a server must not go on looking healthy without one
        channel.send(StepReport(updates, engine.stats()))

    driver = Driver(engine, report)
    while True:
        driver.step()
        if not engine.busy:
            _obey(channel.receive(), driver, channel)
        while channel.has_message():
            _obey(channel.receive(), driver, channel)


def _obey(message: Orders | LoadAdapter | UnloadAdapter, driver: Driver, link: _ServerLink) -> None:
    if isinstance(message, Orders):
        driver.order(*message)
    elif isinstance(message, UnloadAdapter):
        driver.unload_adapter(message.number)
    else:
        try:
            driver.load_adapter(*message)
        except (CheckpointError, SettingError) as error:
            link.send(AdapterLoaded(type(error)(str(error))))
        else:
            link.send(AdapterLoaded(None))


def main() -> None:
    channel = _ServerLink(*map(int, sys.argv[1:]))
    try:
        _run(_load(channel), channel)
    except (HalfbyteError, OSError) as error:
        channel.give_up(error)

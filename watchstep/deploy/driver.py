"""`watchstep deploy`: the controller on DDS, with a second process that damps the motors if this one dies."""

from __future__ import annotations

import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from watchstep.deploy.controller import DAMPING, STATE_TIMEOUT, Controller, MotorCommand, log
from watchstep.deploy.dds import Bus, Network, low_command, messages, newest
from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.recorder import Recorder
from watchstep.errors import InputError

TICK, LISTEN_S = 0.005, 1.0
FAREWELL_TICKS = 40
EPOCH = time.time() - time.monotonic()
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


def drive(controller: Controller, network: Network, logs: str | Path, stop: Callable[[], bool] = lambda: False) -> Path:
    """Drive the robot until a signal comes or `stop()` is true, end in damping, and return the log's path."""
    bus = Bus(network)
    log.setLevel(logging.INFO)
    with closing(Recorder(Path(logs).expanduser())) as recorder, _signalled() as signalled:

        def stopped() -> bool:
            return signalled.is_set() or stop()

        log.info(f"Passive. Waiting for the robot on {network.interface}; the log is {recorder.path}.")
        if dialect := bus.find_robot(stopped):
            robot = _Connection(bus, network, messages.DIALECTS[dialect])
            with _guarded(network, dialect) as heartbeat:
                if not signalled.wait(LISTEN_S) and newest(robot.rivals):
                    controller.on_rival_command(_clock())
                _control(controller, robot, recorder, heartbeat, stopped)
        log.info("Stopped, in damping." if controller.state else "Stopped. No command was sent.")
    return recorder.path


def _clock() -> float:
    """Seconds since 1970, as ROS stamps count them, but steady when the computer's clock is set."""
    return EPOCH + time.monotonic()


def _control(
    controller: Controller,
    robot: _Connection,
    recorder: Recorder,
    heartbeat: Callable[[int], None],
    stopped: Callable[[], bool],
) -> None:
    started = _clock()
    try:
        while not stopped():
            now, steps = _clock(), controller.steps
            robot.read_state(controller, now)
            if controller.state:
                robot.send(controller.tick(now), controller.state.mode_machine)
                heartbeat(controller.state.mode_machine)
            if controller.steps > steps:
                recorder.record(controller, now - started)
            robot.read_map(controller, now)  # after the command, since a map takes milliseconds
            time.sleep(TICK - (_clock() - started) % TICK)
    finally:
        for _ in range(FAREWELL_TICKS if controller.state else 0):
            robot.send(DAMPING, controller.state.mode_machine)
            time.sleep(TICK)


class _Connection:
    """The robot's topics, in the dialect of `types`."""

    def __init__(self, bus: Bus, network: Network, types: Any) -> None:
        self.types, self.layer, self.complaint = types, network.layer, ""
        self.commands, self.rivals = bus.writer("rt/lowcmd", types.LowCmd), bus.reader("rt/lowcmd", types.LowCmd)
        self.states = bus.reader("rt/lowstate", types.LowState)
        self.odometry = bus.reader(network.odometry_topic, messages.Odometry)
        # A map is many packets, so ask for lost ones again if its writer offers that.
        self.sure_maps = bus.reader(network.map_topic, messages.GridMap, reliable=True)
        self.any_maps = bus.reader(network.map_topic, messages.GridMap)

    def send(self, motors: MotorCommand, mode_machine: int) -> None:
        self.commands.write(low_command(motors, mode_machine, self.types))

    def read_state(self, controller: Controller, now: float) -> None:
        if state := newest(self.states):
            first = controller.state is None
            controller.on_state(state, now)
            if first and controller.state:
                log.info(f"A G1 is there (mode_machine {state.mode_machine}). Press L2+Up to stand.")
        if odometry := newest(self.odometry):
            controller.on_odometry(odometry, now)
        other = newest(self.rivals)
        if other and other.crc != low_command(DAMPING, other.mode_machine, self.types).crc:  # not our own guard's
            controller.on_rival_command(now)

    def read_map(self, controller: Controller, now: float) -> None:
        if ground := newest(self.sure_maps if self.sure_maps.get_matched_publications() else self.any_maps):
            try:
                controller.on_map(ElevationMap.from_message(ground, self.layer), now)
            except InputError as error:  # without good maps, the last one goes stale
                if str(error) != self.complaint:
                    self.complaint = str(error)
                    log.warning(f"A map was dropped: {error}")


@contextmanager
def _signalled() -> Iterator[threading.Event]:
    event, main = threading.Event(), threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, lambda *_: event.set()) for number in STOP_SIGNALS if main}
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _guarded(network: Network, dialect: str) -> Iterator[Callable[[int], None]]:
    """Start the guard, in a session of its own so that it outlives our process group, and yield its heartbeat."""
    command = [sys.executable, "-m", __name__, network.interface, str(network.domain), dialect]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, bufsize=0, env=environment, start_new_session=True, **pipes) as guard:  # type: ignore[call-overload]
        if not guard.stdout.readline():
            raise OSError("The process that damps the motors if this one dies did not start.")

        def heartbeat(mode_machine: int) -> None:
            try:
                guard.stdin.write(bytes([mode_machine]))
            except BrokenPipeError:
                raise OSError("The process that damps the motors if this one dies has gone.") from None

        yield heartbeat


def _guard(network: Network, types: Any) -> None:
    """Once the driver has sent a command, send damping whenever it falls silent, and for a moment after its end."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    bus = Bus(network)
    commands, beats = bus.writer("rt/lowcmd", types.LowCmd), queue.SimpleQueue[bytes]()

    def listen() -> None:
        while beat := os.read(0, 4096):
            beats.put(beat)
        beats.put(b"")

    threading.Thread(target=listen, daemon=True).start()
    print("ready", flush=True)
    if not (beat := beats.get()):
        return
    damping, patience = low_command(DAMPING, beat[-1], types), STATE_TIMEOUT + 2 * TICK
    while beat:
        with suppress(queue.Empty):
            beat = beats.get(timeout=patience)
            continue
        while beats.empty():
            commands.write(damping)
            time.sleep(TICK)
    for _ in range(FAREWELL_TICKS):
        commands.write(damping)
        time.sleep(TICK)


if __name__ == "__main__":
    _guard(Network(sys.argv[1], int(sys.argv[2])), messages.DIALECTS[sys.argv[3]])

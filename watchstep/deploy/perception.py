"""The pose and the map that the policy is given, kept sound through the faults of odometry and mapping."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from watchstep.deploy import map_checks
from watchstep.deploy.leg_odometry import LOADED, LegOdometry
from watchstep.deploy.localization import Localizer
from watchstep.deploy.map_checks import NEARBY, BlindSpot
from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.runtime import Fault, Pose

ODOMETRY_TIMEOUT, MAP_TIMEOUT, LATE_S = 1.0, 1.2, 0.5
HEIGHT_LAG_S = 0.3


class Perception:
    """While `tracking`, `pose()` and `map` stay in one frame whatever comes, so that the robot can stand on them.

    A new map waits until odometry from after its arrival has agreed with the legs: it may be built on a jump that the
    odometry has not reported yet.
    """

    def __init__(self, odometry_frame: str | Sequence[float] | None = None) -> None:
        self.legs = LegOdometry()
        self.localizer, self.tracking = Localizer(self.legs, odometry_frame), False
        self.map: ElevationMap | None = None
        self.newest_map: ElevationMap | None = None
        self.waiting: deque[tuple[float, ElevationMap]] = deque(maxlen=32)
        self.blind_spot: BlindSpot | None = None
        self.odometry_at = self.newest_map_at = self.sound_map_at = -math.inf
        self.map_fault = ""  # why the newest map was passed over
        self.height_error = 0.0  # of the odometry, by the feet

    def on_odometry(self, odometry: Any, now: float) -> None:
        localizer = self.localizer
        if not localizer.receive(odometry, now):
            return
        self.odometry_at = now
        if not self.tracking:
            localizer.align((localizer.upright() or localizer.candidates)[0])
            return
        localizer.correct(now)
        while self.waiting and not localizer.jumps and self.waiting[0][0] < localizer.agreed_at:
            self._use(self.waiting.popleft()[1])

    def on_map(self, ground: ElevationMap, now: float) -> None:
        if ground.stamp and self.newest_map and ground.stamp == self.newest_map.stamp:
            return
        self.newest_map, self.newest_map_at = ground, now
        if self.tracking and self.map:
            ground = self._filled(ground)
            try:
                self._check_header(ground)
                map_checks.check_successor(ground, self.map, self.pose())
            except Fault as fault:
                self.map_fault = str(fault)
                return
            self.waiting.append((now, ground))
        self.sound_map_at, self.map_fault = now, ""

    def start(self, now: float) -> None:
        """Take up the newest odometry and map, or raise `Fault` and change nothing."""
        check_fresh("odometry", now - self.odometry_at, ODOMETRY_TIMEOUT)
        check_fresh("map", now - self.newest_map_at, MAP_TIMEOUT)
        assert self.newest_map is not None
        ground = self.newest_map
        self._check_header(ground)
        if self.tracking and not self.localizer.jumps:
            map_checks.check_underfoot(self._filled(ground), self.localizer.soles() - [0, 0, self.height_error])
        else:
            localizer, spot = self._locate(ground)
            if self.tracking and self.map:
                before = self.map.around(self.pose(), NEARBY)
                moved, unmoved = (ground.around(pose, NEARBY) for pose in (localizer.pose(), self.pose()))
                if map_checks.difference(moved, before) > map_checks.difference(unmoved, before) + 0.04:
                    raise Fault("The odometry has jumped, and the map has not. Clear the map.")
            self.localizer, self.blind_spot, self.height_error = localizer, spot, 0.0
        self.tracking, self.sound_map_at, self.map_fault = True, self.newest_map_at, ""
        self.waiting.clear()
        self._use(self._filled(ground))

    def _use(self, ground: ElevationMap) -> None:
        self.map, self.policy_map = ground, map_checks.with_holes(ground)

    def _locate(self, ground: ElevationMap) -> tuple[Localizer, BlindSpot | None]:
        """A localizer with the first mounting that puts the feet on the map."""
        faults = []
        for mounting in self.localizer.upright():
            localizer = copy.deepcopy(self.localizer, {id(self.legs): self.legs})
            localizer.align(mounting)
            try:
                return localizer, map_checks.check_underfoot(ground, localizer.soles())
            except Fault as fault:
                faults.append(fault)
        askew = Fault("The odometry and the IMU disagree about which way is down. Give --odometry-frame.")
        raise faults[0] if faults else askew

    def check(self, now: float, command: np.ndarray) -> None:
        """Raise `Fault` if the robot should not walk on with this command."""
        if self.localizer.jumps:
            raise Fault("The odometry has jumped: it no longer agrees with the legs.")
        check_fresh("odometry", now - self.odometry_at, ODOMETRY_TIMEOUT)
        if self.map_fault and now - self.sound_map_at > MAP_TIMEOUT:
            raise Fault(self.map_fault)
        check_fresh("map", now - self.sound_map_at, MAP_TIMEOUT)
        try:
            map_checks.check_path(self.policy_map, self.pose(), command)
        except Fault as fault:  # a camera's map ends so soon that the robot may get there before a time-out
            ages = {"odometry": now - self.odometry_at, "map": now - self.sound_map_at}
            late = [f"No {name} for {age:.1f} s." for name, age in ages.items() if age > LATE_S]
            raise Fault(" ".join([str(fault), *late])) from None

    def correct_height(self, dt: float) -> None:
        """Odometry drifts in height, but a foot that bears weight is on the ground."""
        assert self.map is not None
        foot = self.legs.load.argmax()
        clearance = map_checks.sole_clearance(self.map, self.localizer.soles()[foot] - [0, 0, self.height_error])
        if self.legs.load[foot] > LOADED and abs(clearance) < map_checks.FEET_TOLERANCE:
            self.height_error += dt / HEIGHT_LAG_S * clearance

    def pose(self) -> Pose:
        pose = self.localizer.pose()
        return pose._replace(z=pose.z - self.height_error * self.tracking)

    def _check_header(self, ground: ElevationMap) -> None:
        if ground.frame != self.localizer.frame:
            raise Fault(f"The odometry is in the frame {self.localizer.frame!r}, but the map in {ground.frame!r}.")
        if ground.stamp and (late := self.localizer.stamp - ground.stamp) > 2:
            raise Fault(f"The map is stamped {late:.1f} s before the odometry.")

    def _filled(self, ground: ElevationMap) -> ElevationMap:
        return self.blind_spot.filled(ground) if self.blind_spot else ground


def check_fresh(name: str, age: float, timeout: float) -> None:
    if age > timeout:
        raise Fault(f"No {name} has come" + (f" for {age:.2f} s." if age < math.inf else " yet."))

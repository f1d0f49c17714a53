"""From the exported file to the robot. It needs only numpy and onnxruntime, and cyclonedds to reach the robot."""

from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.runtime import OnnxPolicy, Pose, Readings, Runtime

__all__ = ["ElevationMap", "OnnxPolicy", "Pose", "Readings", "Runtime"]

"""From the exported file to the robot. This part needs only numpy and onnxruntime, and cyclonedds for the wire."""

from watchstep.deploy.maps import ElevationMap
from watchstep.deploy.runtime import OnnxPolicy, Pose, Readings, Runtime

__all__ = ["ElevationMap", "OnnxPolicy", "Pose", "Readings", "Runtime"]

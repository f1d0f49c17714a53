"""A simulated G1 with its operator, odometry and mapper, and their faults, for trying the driver without a robot."""

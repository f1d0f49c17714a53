"""The Unitree G1: its figures, its leg kinematics and its MuJoCo description."""

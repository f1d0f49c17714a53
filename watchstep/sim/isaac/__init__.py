"""The task in Isaac Lab, and the method as an observation term for tasks of your own. See docs/isaac-lab.md."""

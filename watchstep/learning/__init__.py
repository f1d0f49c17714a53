"""Co-training: the networks, the rsl-rl PPO subclass that refits the foothold model, and run folders."""

"""Registers our tasks. Every `isaaclab` command imports this module, so it imports nothing of ours."""

import gymnasium

for name, preset in (("WatchStep-G1", "Paper"), ("WatchStep-G1-Lab", "Lab")):
    gymnasium.register(
        name,
        entry_point="watchstep.sim.isaac.env:G1Env",
        disable_env_checker=True,
        kwargs={
            "default_agent": "rsl_rl",
            "env_cfg_entry_point": f"watchstep.sim.isaac.configs:{preset}EnvCfg",
            "rsl_rl_cfg_entry_point": f"watchstep.sim.isaac.configs:{preset}AgentCfg",
        },
    )

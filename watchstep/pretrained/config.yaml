perception: fpm
init: ''
steps: 10000000
seed: 0
threads: 0
sim: mujoco
device: auto
checkpoint_every_s: 30.0
robot: {model: g1, body: lab, driven: legs, motors: lab, substeps: 2, step_lift: 0.5, actions: leg, pace: 0.5,
  catch_speed: 0.25, hold_course: 1.0, smoothing: 0.0, ankle_torque: 35.0, legs_collide: true}
terrain:
  kinds: [lab, courses, drops]
  variants: 4
  warmup_levels: 4
  promote_distance: 2.4
  promote_after_fall: false
  file: ''
  cell_size: 0.0
  height_scale: 0.0
  black_is_unknown: false
  mesh_scale: 0.0
  up: ''
  unknown: auto
  met_unseen: false
commands: {max_vx: 1.0, max_vy: 0.5, max_yaw_rate: 1.0, heading_gain: 0.5, hold_s: 7.0, stand: 0.04, pause: 0.3,
  turn: 0.06, forward: 0.25, hurry: 0.75, hurry_speed: 0.48}
episode:
  terminations: [default]
  length_s: 10.0
  max_tilt: 0.8
  min_height: 0.45
  hole_depth: 0.15
rewards:
  track_velocity: 3.0
  track_yaw_rate: 0.7
  progress: 4.5
  turning: 3.0
  stand_pose: 0.8
  restless: -1.5
  upright: 0.8
  gait: 0.5
  clearance: 1.5
  tilt: -12.0
  roll_pitch_rate: -0.03
  vertical_velocity: 0.0
  crouch: -20.0
  hip_twist: -2.0
  hip_deviation: 0.0
  waist_deviation: 0.0
  arm_deviation: 0.0
  action_rate: -0.02
  near_stop: -0.3
  past_stop: -3.0
  action_acc: -0.15
  power: -0.002
  landing: -3.0
  high_step: -15.0
  pace: -0.3
  torque: 0.0
  acceleration: 0.0
  slip: -0.3
  overhang: -2.0
  stumble: -0.5
  feet_close: -5.0
  body_contact: 0.0
  termination: -40.0
  velocity_width: 0.2
  yaw_rate_width: 0.8
  overspeed: 0.3
  clearances: [-0.15, 0.07]
  early_share: 0.5
  uneven_share: 0.1
  steep_speed: 0.56
  floor_at_zero: true
noise: {lin_vel: 0.1, ang_vel: 0.2, gravity: 0.03, joint_pos: 0.01, joint_vel: 1.0, heights: 0.01, map_drift: 0.015,
  unknown_cells: 0.04, faulty_every: 3, camera: true}
randomisation:
  friction: [0.45, 1.1]
  link_mass: 0.1
  torso_mass: 0.25
  torso_com: 0.04
  leg_gains: 0.1
  max_delay: 0.01
  push_speed: 0.25
  push_every_s: 5.0
  steady_force: 0.0
  assist: 0.0
observation:
  actor: [default]
  critic: [default]
  fpm: [default]
  gait_period: 0.8
  encoding: ground
  resolution: 0.05
  map_cells: [49, 33]
  patch_cells: [7, 7]
  hints: true
  footing: false
  critic_cells: [9, 7]
  critic_resolution: 0.15
fpm:
  class_name: ''
  file: ''
  refit_every: 150
  samples: 50000
  hidden: [128, 128]
  learning_rate: 0.005
  cosine_decay: true
  huber_delta: 0.01
  batch_size: 1024
  epochs: 12
  noise_free: false
ppo:
  robots: 512
  rollout_steps: 16
  hidden: [256, 128]
  activation: swish
  epochs: 2
  minibatches: 6
  learning_rate: 0.001
  desired_kl: 0.03
  gamma: 0.98
  lam: 0.9
  clip: 0.2
  entropy: 0.005
  settle_by: 41000000
  fall_cost: 8.0
  hint_loss: 2.0
  smoothness: 5.0
  clip_value: false
  initial_std: 0.5
  optimizer: muon
  mirror_augmentation: false
  bfloat16: true

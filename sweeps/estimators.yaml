# A grid over the advantage estimators and the two network layouts. Add --seeds 5 to rank by a mean.
program: a2c_vec.py
method: grid
metric:
  name: return_mean_100
  goal: maximize
parameters:
  env_id:
    value: CartPole-v1
  total_timesteps:
    value: 200000
  advantage:
    values: [td, n-step, gae, monte-carlo]
  shared_backbone:
    values: [false, true]

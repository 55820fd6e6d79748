# A random search over PPO's settings on LunarLander, which needs the box2d extra.
program: a2c_vec.py
method: random
run_cap: 30
metric:
  name: eval_return_mean
  goal: maximize
parameters:
  env_id:
    value: LunarLander-v3
  algo:
    value: ppo
  total_timesteps:
    value: 500000
  eval_episodes:
    value: 50
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  gamma:
    values: [0.99, 0.995, 0.999]
  clip_coef:
    distribution: q_uniform
    min: 0.1
    max: 0.3
    q: 0.05
  update_epochs:
    min: 2
    max: 10
  num_minibatches:
    values: [2, 4, 8]
  target_kl:
    values: [null, 0.03]
  ent_coef:
    values: [0.0, 0.01]

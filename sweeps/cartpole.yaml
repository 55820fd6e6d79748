# A Bayesian search over A2C's settings on CartPole.
# Here: a2c-tools sweep sweeps/cartpole.yaml --count 20
# With W&B: wandb sweep sweeps/cartpole.yaml, then the wandb agent command that it prints
program: a2c_vec.py
method: bayes
metric:
  name: return_mean_100
  goal: maximize
parameters:
  env_id:
    value: CartPole-v1
  total_timesteps:
    value: 100000
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 2.0e-2
  gamma:
    values: [0.95, 0.98, 0.99]
  gae_lambda:
    min: 0.8
    max: 1.0
  ent_coef:
    values: [0.0, 0.001, 0.01]
  num_steps:
    distribution: q_uniform
    min: 8
    max: 32
    q: 8
  hidden_sizes:
    values: [[32, 32], [64, 64]]
  norm_adv:
    values: [true, false]

"""What Stable-Baselines3, its Zoo, CleanRL, RLlib, Tianshou and rsl_rl call our settings."""

from collections.abc import Collection

# Our setting, how its meaning differs if it does, and the names that it has elsewhere.
_NAMES = [
    ("env_id", "", "env env_name environment gym_id task"),
    ("algo", "", "algorithm alg"),
    ("total_timesteps", "", "n_timesteps timesteps num_timesteps total_steps steps total_frames max_iterations"),
    ("num_envs", "", "n_envs nenvs num_env num_processes num_workers training_num num_envs_per_env_runner"),
    ("num_steps", "", "n_steps nsteps rollout_length rollout_steps rollout_fragment_length num_steps_per_env horizon"),
    ("num_steps", "a rollout holds num_envs * num_steps steps", "train_batch_size step_per_collect frames_per_batch"),
    (
        "num_minibatches",
        "that is num_envs * num_steps / the size of a minibatch",
        "batch_size minibatch_size mini_batch_size sgd_minibatch_size",
    ),
    ("num_minibatches", "", "nminibatches n_minibatches num_mini_batch num_mini_batches"),
    (
        "update_epochs",
        "",
        "n_epochs epochs num_epochs noptepochs ppo_epoch ppo_epochs num_sgd_iter num_learning_epochs "
        "repeat_per_collect",
    ),
    ("clip_coef", "", "clip_range cliprange clip_param clip_ratio clip_eps clip_epsilon eps_clip clip"),
    ("clip_vloss", "it clips by clip_coef", "clip_range_vf vf_clip_param value_clip use_clipped_value_loss"),
    ("learning_rate", "", "lr actor_lr policy_lr pi_lr"),
    ("critic_learning_rate", "", "critic_lr vf_lr value_lr"),
    ("anneal_lr", "", "lr_schedule lr_decay use_linear_lr_decay"),
    ("gamma", "", "discount discount_factor"),
    ("gae_lambda", "", "lam lambda lambda_ lmbda"),
    ("advantage", "", "gae use_gae"),
    ("ent_coef", "", "entropy_coef entropy_coeff entropy_cost"),
    ("vf_coef", "", "value_coef value_loss_coef vf_loss_coeff"),
    ("max_grad_norm", "", "grad_clip clip_grad_norm"),
    ("target_kl", "", "desired_kl kl_target"),
    ("norm_adv", "", "normalize_advantage normalize_advantages"),
    ("norm_obs", "norm_reward does the same for rewards", "normalize vec_normalize normalize_obs"),
    ("norm_reward", "", "normalize_reward rew_norm"),
    ("hidden_sizes", "", "net_arch policy_kwargs fcnet_hiddens hidden_dims layers"),
    ("shared_backbone", "", "vf_share_layers share_features_extractor"),
    ("log_std", "", "log_std_init"),
    ("noise_correlation", "it gives smooth exploration without gSDE", "use_sde sde_sample_freq"),
    ("optimizer", "", "use_rms_prop optimizer_class"),
    ("frame_stack", "", "n_stack"),
    ("wrappers", "", "env_wrapper wrapper_class"),
    ("vector", "", "vec_env vec_env_cls"),
    ("threads", "", "num_threads n_jobs"),
    ("cuda", "", "gpu use_cuda num_gpus"),
    ("seed", "the same seed gives the same run", "torch_deterministic"),
    ("eval_every", "", "eval_freq eval_interval"),
    ("eval_episodes", "", "n_eval_episodes test_num"),
    ("log_every", "it counts steps", "log_interval"),
    ("log_info", "", "info_keywords"),
    ("checkpoint_seconds", "every run is saved", "save_model"),
    ("keep_every", "it counts steps, and the latest checkpoint is always saved", "save_freq save_interval"),
    ("run_dir", "", "log_folder log_dir logdir tensorboard_log output_dir save_dir"),
    ("exp_name", "", "run_name tb_log_name experiment_name name"),
    ("init_from", "resume goes on with the same run", "trained_agent load_path checkpoint"),
    ("config", "", "conf_file"),
    ("quiet", "", "verbose"),
    ("track", "", "wandb use_wandb"),
    ("wandb_project_name", "", "wandb_project"),
]


def our_name(name: str, settings: Collection[str]) -> tuple[str, str] | None:
    """The one of `settings` that another library calls `name`, and a remark on it."""
    found = ((ours, remark) for ours, remark, theirs in _NAMES if ours in settings and name in theirs.split())
    return next(found, None)

"""The dynamics of Gymnasium's five classic-control tasks, in scalar arithmetic that compiles for CPU and CUDA."""

from math import cos, floor, pi, radians, sin

from gymnasium.envs.registration import EnvSpec, load_env_creator
from numpy import ndarray

from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.rng import uniform

Four = tuple[float, float, float, float]
POLE_ANGLE_LIMIT = radians(12)


def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


def wrap(angle: float) -> float:
    """The same angle in [-pi, pi)."""
    return angle - 2 * pi * floor((angle + pi) / (2 * pi))


def show_state(state: ndarray, obs: ndarray) -> None:
    for i in range(len(state)):
        obs[i] = state[i]


def cartpole_reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
    for i in range(4):
        state[i] = uniform(rng, -0.05, 0.05)
    show_state(state, obs)


def cartpole_step(state: ndarray, action: int, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    pole_mass, mass, half_length, dt = 0.1, 1.1, 0.5, 0.02
    speed, spin = state[1], state[3]
    sine, cosine = sin(state[2]), cos(state[2])
    push = ((10.0 if action == 1 else -10.0) + pole_mass * half_length * spin**2 * sine) / mass
    spin_rate = (9.8 * sine - cosine * push) / (half_length * (4 / 3 - pole_mass * cosine**2 / mass))
    state[0] += dt * speed
    state[1] += dt * (push - pole_mass * half_length * spin_rate * cosine / mass)
    state[2] += dt * spin
    state[3] += dt * spin_rate
    show_state(state, obs)
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > POLE_ANGLE_LIMIT


def acrobot_reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
    for i in range(4):
        state[i] = uniform(rng, -0.1, 0.1)
    acrobot_observe(state, obs)


def acrobot_step(state: ndarray, action: int, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    torque, dt = action - 1.0, 0.2
    start = (state[0], state[1], state[2], state[3])
    k1 = acrobot_rates(start, torque)  # one step of fourth-order Runge-Kutta
    k2 = acrobot_rates(moved(start, k1, dt / 2), torque)
    k3 = acrobot_rates(moved(start, k2, dt / 2), torque)
    k4 = acrobot_rates(moved(start, k3, dt), torque)
    for i in range(4):
        state[i] += dt / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    state[0], state[1] = wrap(state[0]), wrap(state[1])
    state[2], state[3] = clip(state[2], 4 * pi), clip(state[3], 9 * pi)
    acrobot_observe(state, obs)
    raised = -cos(state[0]) - cos(state[0] + state[1]) > 1.0
    return (0.0 if raised else -1.0), raised


def acrobot_rates(point: Four, torque: float) -> Four:
    """Sutton and Barto's equations, with links of unit mass, length and inertia, balanced at their middles."""
    upper, lower, upper_spin, lower_spin = point
    sine, cosine = sin(lower), cos(lower)
    inertia, coupling = 3.5 + cosine, 1.25 + 0.5 * cosine
    lower_load = 0.5 * 9.8 * sin(upper + lower)
    upper_load = -sine * lower_spin * (0.5 * lower_spin + upper_spin) + 1.5 * 9.8 * sin(upper) + lower_load
    drive = torque + coupling / inertia * upper_load - 0.5 * upper_spin**2 * sine - lower_load
    lower_rate = drive / (1.25 - coupling**2 / inertia)
    return upper_spin, lower_spin, -(coupling * lower_rate + upper_load) / inertia, lower_rate


def moved(point: Four, rates: Four, dt: float) -> Four:
    return point[0] + dt * rates[0], point[1] + dt * rates[1], point[2] + dt * rates[2], point[3] + dt * rates[3]


def acrobot_observe(state: ndarray, obs: ndarray) -> None:
    obs[0], obs[1], obs[2], obs[3] = cos(state[0]), sin(state[0]), cos(state[1]), sin(state[1])
    obs[4], obs[5] = state[2], state[3]


def pendulum_reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
    state[0], state[1] = uniform(rng, -pi, pi), uniform(rng, -1.0, 1.0)
    pendulum_observe(state, obs)


def pendulum_step(state: ndarray, action: ndarray, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    torque, dt = clip(action[0], 2.0), 0.05
    cost = wrap(state[0]) ** 2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
    state[1] = clip(state[1] + dt * (15.0 * state[2] + 3.0 * torque), 8.0)
    state[0] += dt * state[1]
    pendulum_observe(state, obs)
    return -cost, False


def pendulum_observe(state: ndarray, obs: ndarray) -> None:
    state[2] = sin(state[0])  # kept for the next step, as it is a third of a step's cost
    obs[0], obs[1], obs[2] = cos(state[0]), state[2], state[1]


def car_reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
    state[0] = uniform(rng, -0.6, -0.4)
    show_state(state, obs)


def car_step(state: ndarray, action: int, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    return -1.0, car_drive(state, obs, 0.001 * (action - 1), 0.5)


def continuous_car_step(state: ndarray, action: ndarray, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    arrived = car_drive(state, obs, 0.0015 * clip(action[0], 1.0), 0.45)
    return (100.0 if arrived else 0.0) - 0.1 * action[0] ** 2, arrived


def car_drive(state: ndarray, obs: ndarray, push: float, goal: float) -> bool:
    speed = clip(state[1] + push - 0.0025 * cos(3 * state[0]), 0.07)
    state[0] = min(max(state[0] + speed, -1.2), 0.6)
    state[1] = 0.0 if state[0] == -1.2 and speed < 0 else speed
    show_state(state, obs)
    return state[0] >= goal and state[1] >= 0


# reset, step and state size, by entry point within gymnasium.envs.classic_control
TASKS = {
    "cartpole:CartPoleEnv": (cartpole_reset, cartpole_step, 4),
    "acrobot:AcrobotEnv": (acrobot_reset, acrobot_step, 4),
    "pendulum:PendulumEnv": (pendulum_reset, pendulum_step, 3),
    "mountain_car:MountainCarEnv": (car_reset, car_step, 2),
    "continuous_mountain_car:Continuous_MountainCarEnv": (car_reset, continuous_car_step, 2),
}
STOCK_TIME_LIMITS = {
    "CartPole-v0": 200,
    "CartPole-v1": 500,
    "Acrobot-v1": 500,
    "Pendulum-v1": 200,
    "MountainCar-v0": 200,
    "MountainCarContinuous-v0": 999,
}


def find(spec: EnvSpec) -> Physics | None:
    """The physics of the Gymnasium class that `spec` names, unless that class has been patched."""
    task = TASKS.get(str(spec.entry_point).removeprefix("gymnasium.envs.classic_control."))
    if task is None:
        return None
    env = load_env_creator(str(spec.entry_point))()  # type: ignore[call-arg]
    methods = [value for value in vars(type(env)).values() if callable(value)]
    if not all(getattr(method, "__module__", "").startswith("gymnasium.") for method in methods):
        return None
    reset, step, state_size = task
    return Physics(reset, step, state_size, env.observation_space, env.action_space)  # type: ignore[arg-type]

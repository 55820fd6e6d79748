"""A native env with all that a real problem needs: ordering stock against a table of daily demand.

    python a2c_vec.py --env-id examples.inventory:Inventory-v0 --log-info cost lost_sales
    python a2c_vec.py --env-id examples.inventory:Inventory-v0 --env-kwargs demand=sales.csv holding_cost=0.1

Each day the shop orders some cases, which arrive three days later. Demand that it cannot meet is lost, and a little of
the stock spoils overnight. An order that could overfill the store is masked. Another table or another cost runs on
the same machine code.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_runtime.envs import native

LEAD_DAYS, FORECAST_DAYS, MOST_CASES = 3, 7, 7
DAY, STOCK, ON_ORDER = range(3)  # where each number sits in `state`; orders follow in the order that they arrive

DAYS = np.arange(364)
WEEK = np.array([0.7, 0.8, 0.8, 0.9, 1.2, 1.7, 0.9])
MEAN_DEMAND = 12 * WEEK[DAYS % 7] * (1 + 0.4 * np.sin(2 * np.pi * DAYS / len(DAYS)))


def reset(state: np.ndarray, obs: Any, rng: np.ndarray, params: Any) -> None:
    state[DAY] = native.integer(rng, 0, len(params.demand))
    state[STOCK] = native.integer(rng, 0, params.capacity // 2 + 1)
    observe(state, obs, params)


def step(state: np.ndarray, action: int, obs: Any, rng: np.ndarray, params: Any, info: Any) -> tuple[float, bool]:
    stock, ordered = state[STOCK] + state[ON_ORDER], action * params.case_size
    for day in range(LEAD_DAYS - 1):
        state[ON_ORDER + day] = state[ON_ORDER + day + 1]
    state[ON_ORDER + LEAD_DAYS - 1] = ordered

    wanted = native.poisson(rng, params.demand[int(state[DAY])])
    sold = min(stock, wanted)
    state[STOCK] = stock - sold - native.binomial(rng, int(stock - sold), params.spoilage)
    state[DAY] = (state[DAY] + 1) % len(params.demand)
    observe(state, obs, params)

    cost = params.unit_cost * ordered + params.holding_cost * state[STOCK] + (params.delivery_cost if ordered else 0.0)
    info["cost"], info["lost_sales"] = cost, wanted - sold
    return params.price * sold - cost, False


def action_mask(state: np.ndarray, mask: np.ndarray, params: Any) -> None:
    room = params.capacity - state[STOCK]
    for day in range(LEAD_DAYS):
        room -= state[ON_ORDER + day]
    for cases in range(1, len(mask)):
        mask[cases] = cases * params.case_size <= room


def observe(state: np.ndarray, obs: Any, params: Any) -> None:
    obs["stock"][0] = state[STOCK]
    for day in range(LEAD_DAYS):
        obs["on_order"][day] = state[ON_ORDER + day]
    for day in range(FORECAST_DAYS):
        obs["forecast"][day] = params.demand[(int(state[DAY]) + day) % len(params.demand)]


INVENTORY = native.Physics(
    reset,
    step,
    state_size=ON_ORDER + LEAD_DAYS,
    observation_space=spaces.Dict(
        stock=spaces.Box(0, np.inf, (1,)),
        on_order=spaces.Box(0, np.inf, (LEAD_DAYS,)),
        forecast=spaces.Box(0, np.inf, (FORECAST_DAYS,)),
    ),
    action_space=spaces.Discrete(MOST_CASES + 1),
    params={
        "demand": MEAN_DEMAND,
        "capacity": 100,
        "case_size": 6,
        "price": 2.0,
        "unit_cost": 1.0,
        "delivery_cost": 4.0,
        "holding_cost": 0.05,
        "spoilage": 0.02,
    },
    info_keys=("cost", "lost_sales"),
    action_mask=action_mask,
)
native.register("Inventory-v0", INVENTORY, max_episode_steps=91)

"""A stand-in for an exported Godot game: the plugin's side of the protocol around a small chase.

Each agent steers to a target of its own. It shares no code with a2c-vec, and needs only the standard library
unless it plays a model. Beside the plugin's flags it takes these, also in STAND_IN_FLAGS:

  --actions=mixed|discrete|continuous   --view=vector|camera|both   --agents=N   --record=FOLDER
  --wait=SECONDS                        before connecting; the plugin waits 1
  --declare=JSON                        replace parts of env_info
  --fault=NAME --fault_at=STEP          misbehave; see Sync.misbehave
  --model=FILE                          play an ONNX file and print the mean return
  --model=FILE --observations=FILE      print the actions for a JSON list of observations and an action space
"""

import json
import math
import os
import random
import socket
import subprocess
import sys
import time

FIELD, SPEED, REACH, LONGEST_EPISODE, CAMERA = 400.0, 40.0, 40.0, 20, (16, 20)
STICK, BUTTONS = {"size": 1, "action_type": "continuous"}, {"size": 3, "action_type": "discrete"}
# Not in alphabetical order, so that sorting the heads swaps them.
ACTION_SPACES = {
    "mixed": {"vertical": STICK, "horizontal": BUTTONS},
    "discrete": {"vertical": BUTTONS, "horizontal": BUTTONS},
    "continuous": {"vertical": STICK, "horizontal": STICK},
}


class Chaser:
    """An AIController and its player. A catch pays 1 and each tick costs 0.05."""

    def __init__(self, args):
        self.action_space, self.view = ACTION_SPACES[args.get("actions", "mixed")], args.get("view", "vector")
        self.velocity = {"horizontal": 0.0, "vertical": 0.0}
        self.reward, self.done, self.caught = 0.0, False, False
        self.reset()

    def reset(self):
        self.x, self.y = (random.choice((-1, 1)) * random.uniform(60, 180) for _ in range(2))  # from agent to target
        self.ticks, self.needs_reset = 0, False

    def physics_process(self):
        before = math.hypot(self.x, self.y)
        self.x = max(-FIELD, min(FIELD, self.x - SPEED * self.velocity["horizontal"]))
        self.y = max(-FIELD, min(FIELD, self.y - SPEED * self.velocity["vertical"]))
        self.ticks += 1
        distance = math.hypot(self.x, self.y)
        self.caught = distance < REACH
        self.reward += (before - distance) / FIELD + self.caught - 0.05
        if self.caught or self.needs_reset or self.ticks >= LONGEST_EPISODE:
            self.done = True  # as many games do, also when it was the trainer that asked for the reset
            self.reset()

    def get_obs_space(self):
        vector = {"obs": {"size": [3], "space": "box"}} if self.view != "camera" else {}
        return vector | ({"camera_2d": {"size": [3, *CAMERA], "space": "box"}} if self.view != "vector" else {})

    def get_obs(self):
        # In pixels and off centre, so that a model without its normalisation plays badly.
        vector = {"obs": [1000 + self.x, 1000 + self.y, self.ticks]} if self.view != "camera" else {}
        return vector | ({"camera_2d": self.picture().hex()} if self.view != "vector" else {})

    def picture(self):
        """A green dot where the target is, as Image.get_data() lays it out: row by row, red, green and blue."""
        height, width = CAMERA
        row, column = (int((at + FIELD) / (2 * FIELD + 1) * side) for at, side in ((self.y, height), (self.x, width)))
        pixels = bytearray(height * width * 3)
        pixels[(row * width + column) * 3 + 1] = 255
        return pixels

    def set_action(self, action):
        for name, head in self.action_space.items():
            if head["action_type"] == "discrete":
                assert action[name] in range(head["size"]), action
                self.velocity[name] = action[name] - 1
            else:
                [self.velocity[name]] = action[name]
                assert -1 <= self.velocity[name] <= 1, action

    def zero_reward(self):
        self.reward = 0.0

    def set_done_false(self):
        self.done = False


class Sync:
    """The plugin's node: every `action_repeat` ticks it reports to the trainer, then obeys it."""

    def __init__(self, args, agents):
        self.args, self.agents, self.steps = args, agents, 0
        self.just_reset = self.owes_step = False
        time.sleep(float(args.get("wait", 0)))
        self.stream = socket.create_connection(("127.0.0.1", int(args["port"])))
        self.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.incoming = self.stream.makefile("rb")
        assert self.get() == {"type": "handshake", "major_version": "0", "minor_version": "7"}
        assert self.get() == {"type": "env_info"}
        declared = {
            "type": "env_info",
            "observation_space": [agent.get_obs_space() for agent in agents],
            "action_space": [agent.action_space for agent in agents],
            "n_agents": len(agents),
            "agent_policy_names": ["shared_policy"] * len(agents),
        }
        self.put(declared | json.loads(args.get("declare", "{}")))

    def get(self):
        if not (header := self.incoming.read(4)):
            sys.exit()
        return json.loads(self.incoming.read(int.from_bytes(header, "little")))

    def put(self, message):
        self.put_bytes(json.dumps(message, separators=(",", ":")).encode())

    def put_bytes(self, data):
        self.stream.sendall(len(data).to_bytes(4, "little") + data)

    def process(self):
        agents = self.agents
        report = {"obs": [a.get_obs() for a in agents], "info": [{"is_success": a.caught} for a in agents]}
        if self.just_reset:
            self.just_reset = False
            self.put({"type": "reset", **report})
            return
        if self.owes_step:
            self.owes_step, self.steps = False, self.steps + 1
            step = {"type": "step", **report, "reward": [a.reward for a in agents], "done": [a.done for a in agents]}
            for agent in agents:
                agent.zero_reward()
                agent.set_done_false()
            if "fault" in self.args and self.steps == int(self.args["fault_at"]):
                self.misbehave(self.args["fault"], step)
            self.put(step)
        self.obey()

    def obey(self):
        while (message := self.get())["type"] == "call":
            self.put({"type": "call", "returns": [getattr(agent, message["method"])() for agent in self.agents]})
        if message["type"] == "close":
            sys.exit()
        if message["type"] == "reset":
            self.just_reset = True
            for agent in self.agents:
                agent.needs_reset = True
        else:
            self.owes_step = True
            for agent, action in zip(self.agents, message["action"], strict=True):
                agent.set_action(action)

    def misbehave(self, fault, step):
        match fault:
            case "quit":
                self.stream.sendall((100).to_bytes(4, "little") + b'{"type":')
                sys.exit(3)
            case "oversized":
                self.stream.sendall(b"\xff" * 4)
            case "not-json":
                self.put_bytes(b'{"type":"step","obs":[{"obs":[nan]}]}')
            case "wrong-type":
                self.put([step])
            case "short-obs":
                self.put(step | {"obs": [{"obs": [0.0]}] * len(self.agents)})
            case "few-rewards":
                self.put(step | {"reward": [0.0]})
            case "no-done":
                self.put({key: value for key, value in step.items() if key != "done"})
        hang()


class Model:
    """Loads and reads an ONNX file as the plugin does."""

    def __init__(self, path, action_space):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        with open(path, "rb") as file:
            self.session = onnxruntime.InferenceSession(file.read(), providers=["CPUExecutionProvider"])
        self.action_space = action_space
        [width] = [output.shape[1] for output in self.session.get_outputs() if output.name == "output"]
        assert isinstance(width, int)
        self.means_only = all(head["action_type"] == "continuous" for head in action_space.values())
        self.means_only &= width == sum(head["size"] for head in action_space.values())

    def act(self, obs):
        import numpy as np

        inputs = {key: np.array([values], np.float32) for key, values in obs.items()}
        output, _ = self.session.run(["output", "state_outs"], {"state_ins": np.ones(1, np.float32), **inputs})
        numbers, action = output[0].tolist(), {}
        for name, head in self.action_space.items():
            own = numbers[: head["size"]]
            if head["action_type"] == "discrete":
                action[name] = own.index(max(own)) if max(own) > 0 else 0  # older plugins start their search from 0
            else:
                action[name] = [max(-1.0, min(1.0, mean)) for mean in own]
            numbers = numbers[head["size"] * (1 if head["action_type"] == "discrete" or self.means_only else 2) :]
        assert not numbers
        return action


def play(path, agent, episodes=100):
    model = Model(path, agent.action_space)
    for _ in range(episodes):
        while not agent.done:
            obs = {key: list(bytes.fromhex(value)) if "2d" in key else value for key, value in agent.get_obs().items()}
            agent.set_action(model.act(obs))
            agent.physics_process()
        agent.set_done_false()
    return agent.reward / episodes


def hang():
    time.sleep(120)
    sys.exit()


def main():
    words = sys.argv[1:] + os.environ.get("STAND_IN_FLAGS", "").split()
    args = dict(word.removeprefix("--").partition("=")[::2] for word in words)
    random.seed(int(args.get("env_seed", 1)))
    if "record" in args:
        helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(120)"])
        with open(draft := os.path.join(args["record"], str(os.getpid())), "w") as file:
            json.dump({"pids": [os.getppid(), os.getpid(), helper.pid], "args": args}, file)
        os.replace(draft, f"{draft}.game")
    if "observations" in args:
        with open(args["observations"]) as file:
            observations, action_space = json.load(file)
        return print(json.dumps(list(map(Model(args["model"], action_space).act, observations))))
    agents = [Chaser(args) for _ in range(int(args.get("agents", 16)))]
    if "model" in args:
        return print(play(args["model"], agents[0]))
    if args.get("fault") == "never-connect":
        hang()
    sync = Sync(args, agents)
    while True:
        sync.process()
        for _ in range(int(args.get("action_repeat", 1))):
            for agent in agents:
                agent.physics_process()


if __name__ == "__main__":
    main()

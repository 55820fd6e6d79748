"""Each way in which Python state could make a replay stale, and what must not be mistaken for one."""

import contextlib
import cProfile
import gc
import math
import subprocess
import sys
import time
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from a2c_runtime.capture.python_state import Watch, paused, tensor_test, user_line

X = torch.ones(2, 2)


def follow(function, *context, arguments=()):
    watch = Watch(function, *context)
    with watch.following():
        function(*context, *arguments)
    return watch


def replayable(function, *context):
    watch = follow(function, *context)
    assert (watch.objection, watch.wrote) == (None, None)
    return watch


def program(setup, body):
    """The globals of a new module, in which `f` runs `body`."""
    names = {"__name__": "mine", "X": X}
    exec(compile(f"def f(): {body}\n{PRELUDE}\n{setup}", "mine.py", "exec"), names)
    return names


PRELUDE = """
import array, collections, contextlib, contextvars, copy, ctypes, dataclasses, datetime, enum, functools, io
import itertools, logging, math, multiprocessing, operator, os, pathlib, random, threading, time, types, typing, weakref
import gymnasium, numpy as np, torch, torch.nn.functional as F
from torch import distributions, nn
class Base:
    default = 1.0
    def method(self): return self.gain
    @property
    def doubled(self): return 2 * self.gain
class Thing(Base): pass
class Other(Base): default = 2.0
o = Thing()
o.gain, o.unread, o.layer1 = 1.0, 0, 1.0
def same(x): return x
def closure(gain, unread=0):
    def read(): return (lambda: gain)() if gain else unread
    return read
net = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(), nn.Dropout(0.0), nn.LayerNorm(2))
w = net[0].weight
def backward(): return torch.autograd.grad(net(X).sum(), w)
"""
ADAM = "opt = torch.optim.Adam(net.parameters()); net(X).sum().backward(); opt.step()"
SLOTS = "class S: __slots__ = 'a', 'b'\ns = S(); s.a = 1"
AUTOGRAD_FUNCTION = """
def make(o):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x.clone()
        @staticmethod
        def backward(ctx, g): return g * o.gain
    return Scale
Scale = make(o)
"""

# Setup, the function's body, a change, and what undoes it.
CHANGES = [
    ("g = 1.0", "g", "g = 2.0", "g = float('1')"),
    ("g = 1", "g", "g = 1.0", "g = 1"),
    ("g = 1", "g", "g = True", "g = 1"),
    ("g = 1", "g", "del g", "g = 1"),
    ("g = float('nan')", "g", "g = 0.0", "g = float('nan')"),
    ("g = torch.ones(1)", "g", "old, g = g, torch.ones(1)", "g = old"),
    ("c = types.ModuleType('c'); c.X = 1", "c.X", "c.X = 2", "c.X = 1"),
    ("c = types.ModuleType('c'); c.X = 1", "same(c).X", "c.X = 2", "c.X = 1"),
    ("", "abs(1)", "abs = same", "del abs"),
    ("", "F.relu(X)", "old, F.relu = F.relu, same", "F.relu = old"),
    ("", "net(X)", "old, F.leaky_relu = F.leaky_relu, same", "F.leaky_relu = old"),
    ("", "(X + 1).relu()", "torch.Tensor.relu = same", "del torch.Tensor.relu"),
    ("", "__import__('math').tau", "old, math.tau = math.tau, 6", "math.tau = old"),
    ("", "from math import tau", "old, math.tau = math.tau, 6", "math.tau = old"),
    ("g = closure(1); c = g.__closure__[0]", "g()", "c.cell_contents = 2", "c.cell_contents = 1"),
    ("g = lambda a=1: a", "g()", "g.__defaults__ = (2,)", "g.__defaults__ = (1,)"),
    ("g = lambda *, a=1: a", "g()", "g.__kwdefaults__['a'] = 2", "g.__kwdefaults__['a'] = 1"),
    ("g = lambda a=o: a.gain", "g()", "o.gain = 2.0", "o.gain = 1.0"),
    ("", "same(1)", "old, same.__code__ = same.__code__, f.__code__", "same.__code__ = old"),
    *[
        (setup, body, "o.gain = 2.0", "o.gain = 1.0")
        for setup, body in [
            *[("", body) for body in ("o.gain", "o.method()", "o.doubled", "same(o).gain", "[t.gain for t in [o]]")],
            *[("", body) for body in ("vars(o)['gain']", "o.__dict__.get('gain')", "sum(vars(o).values())")],
            *[("", body) for body in ("getattr(o, 'GAIN'.lower())", "getattr(same(o), 'GAIN'.lower())")],
            *[("", body) for body in ("operator.attrgetter('gain')(o)", "list(map(getattr, [o], ['gain']))")],
            *[("", body) for body in ("copy.copy(o).gain", "copy.deepcopy([o])", "object.__getattribute__(o, 'gain')")],
            *[("", body) for body in ("(o if X is not None else X).gain", "types.SimpleNamespace(a=o).a.gain")],
            ("", "'{0.gain}'.format(o)"),
            ("", "\n match o:\n  case Thing(gain=g): return g"),
            ("g = o.method", "g()"),
            ("g = functools.partial(Base.method, o)", "g()"),
            ("g = weakref.ref(o)", "g().gain"),
            ("g = weakref.WeakValueDictionary(a=o)", "g['a'].gain"),
            ("g = functools.cache(lambda: o); g()", "g().gain"),
            ("g = functools.lru_cache(2)(lambda: o); g()", "g().gain"),
            ("g = {o}", "next(iter(g)).gain"),
            ("g = np.array([o])", "g[0].gain"),
            ("g = collections.namedtuple('P', 'a')(o)", "g.a.gain"),
            ("g = torch.no_grad()((lambda t: lambda: t.gain)(o))", "g()"),
            ("@contextlib.contextmanager\ndef g(t=o): yield t.gain", "\n with g(): pass"),
            ("class G:\n def __getattr__(self, name): return getattr(o, name)\ng = G()", "g.gain"),
            ("class G(Base):\n def method(self): return super().method()\no.__class__ = G", "o.method()"),
            ("Thing.__mul__ = (lambda t: lambda *_: t.gain)(o)", "Thing() * 2"),
            ("w.register_hook((lambda t: lambda g: g * t.gain)(o))", "backward()"),
            ("net.register_forward_hook((lambda t: lambda m, i, y: y * t.gain)(o))", "net(X)"),
            (AUTOGRAD_FUNCTION, "torch.autograd.grad(Scale.apply(w).sum(), w)"),
        ]
    ],
    ("", "getattr(o, f'layer{1}')", "o.layer1 = 2.0", "o.layer1 = 1.0"),
    ("", "o.default", "Base.default = 2.0", "Base.default = 1.0"),
    ("", "Thing().default", "Base.default = 2.0", "Base.default = 1.0"),
    ("", "type(o).default", "Thing.default = 2.0", "del Thing.default"),
    ("", "o.default", "o.default = 2.0", "del o.default"),
    ("", "o.default", "o.__class__ = Other", "o.__class__ = Thing"),
    ("", "isinstance(o, Other)", "o.__class__ = Other", "o.__class__ = Thing"),
    ("", "o.gain", "old, o.__dict__ = vars(o), {'gain': 2.0}", "o.__dict__ = old"),
    ("", "o.gain", "Thing.gain = property(same)", "del Thing.gain"),
    ("", "hasattr(o, 'new')", "o.new = 1", "del o.new"),
    ("", "getattr(same(o), 'new', 0)", "Base.new = 1", "del Base.new"),
    ("", "\n try: same(o).new\n except AttributeError: pass", "o.new = 1", "del o.new"),
    ("", "o.method()", "o.method = same", "del o.method"),
    ("", "o.method()", "Thing.method = same", "del Thing.method"),
    ("", "bool(o)", "Base.__bool__ = same", "del Base.__bool__"),
    ("", "o.gain = 1.0", "o.gain = 2.0", "o.gain = 1.0"),
    ("g = dataclasses.make_dataclass('D', 'a')(1)", "dataclasses.asdict(g)", "g.a = 2", "g.a = 1"),
    (SLOTS, "s.a", "s.a = 2", "s.a = 1"),
    (SLOTS, "hasattr(s, 'b')", "s.b = 2", "del s.b"),
    (SLOTS, "copy.copy(s)", "s.a = 2", "s.a = 1"),
    ("g = {'a': 1}", "g.get('b')", "g['b'] = 1", "del g['b']"),
    ("g = {}", "'b' in g", "g.update({'b': 1})", "g.clear()"),
    ("g = {}", "g.get('a'), g.get('b'), g.get('c')", "g.update({'b': 1})", "g.clear()"),
    ("g = {'a': 1, 'b': 1}", "list(g)", "g['a'] = g.pop('a')", "g['b'] = g.pop('b')"),
    ("g = collections.OrderedDict(a=1, b=1)", "list(g)", "g.move_to_end('a')", "g.move_to_end('b')"),
    ("g = collections.defaultdict(int, a=1)", "g['a']", "g['a'] = 2", "g['a'] = 1"),
    ("g = dict.fromkeys(range(5000), 1)", "sum(g.values())", "g[4000] = 2", "g[4000] = 1"),
    ("d = {'a': 1}; g = types.MappingProxyType(d)", "g['a']", "d['a'] = 2", "d['a'] = 1"),
    ("g = [1.0] * 5000", "sum(g)", "g[4000] = 2.0", "g[4000] = float('1')"),
    ("g = [1, 2]", "g[-1]", "g.append(3)", "g.pop()"),
    ("g = []", "len(g)", "g.append(3)", "g.pop()"),
    ("g = {1}", "2 in g", "g.add(2)", "g.remove(2)"),
    ("g = collections.deque([1, 2])", "g[0]", "g.rotate()", "g.rotate()"),
    ("g = ([1],)", "g[0][0]", "g[0][0] = 2", "g[0][0] = 1"),
    ("g = np.ones(4)", "g[::2].sum()", "g[2] = np.nan", "g[2] = 1"),
    ("g = bytearray(2)", "g[0]", "g[0] = 1", "g[0] = 0"),
    ("g = array.array('f', [1])", "g[0]", "g[0] = 2", "g[0] = 1"),
    ("g = functools.partial(same, x=1)", "g()", "g.keywords['x'] = 2", "g.keywords['x'] = 1"),
    ("g = functools.cache(lambda: o.gain); g()", "g()", "o.gain = 2; g.cache_clear()", "o.gain = 1.0; g()"),
    ("", "os.environ.get('A2C_TEST')", "os.environ['A2C_TEST'] = '1'", "del os.environ['A2C_TEST']"),
    *[
        ("", "net(X)", change, undo)
        for change, undo in [
            ("old, net[1] = net[1], nn.ReLU()", "net[1] = old"),
            ("net.append(nn.ReLU())", "net._modules.popitem()"),
            ("net[0].weight = nn.Parameter(w.clone())", "net[0].weight = w"),
            ("net[1].negative_slope = 0.5", "net[1].negative_slope = 0.01"),
            ("net[2].p = 0.5", "net[2].p = 0.0"),
            ("net[3].eps = 0.5", "net[3].eps = 1e-5"),
            ("net.eval()", "net.train()"),
            ("net[1].forward = same", "del net[1].forward"),
            ("old, nn.Linear.forward = nn.Linear.forward, same", "nn.Linear.forward = old"),
            ("h = net[1].register_forward_hook(same)", "h.remove()"),
            ("h = net.register_forward_pre_hook(same)", "h.remove()"),
            ("h = net[0].register_full_backward_hook(same)", "h.remove()"),
            ("h = nn.modules.module.register_module_forward_hook(same)", "h.remove()"),
            ("nn.utils.parametrize.register_parametrization(net[0], 'weight', nn.Tanh())", None),
            ("w.requires_grad_(False)", "w.requires_grad_()"),
            ("old, w.data = w.data, w.data.clone()", "w.data = old"),
            ("w.data = w.data.T", "w.data = w.data.T"),
            ("torch.set_default_dtype(torch.float64)", "torch.set_default_dtype(torch.float32)"),
            ("torch.set_grad_enabled(False)", "torch.set_grad_enabled(True)"),
            ("torch.set_autocast_enabled('cpu', True)", "torch.set_autocast_enabled('cpu', False)"),
        ]
    ],
    ("", "net.train(); net.eval(); net.train()", "net[0].eval()", "net.train()"),
    ("g = nn.BatchNorm1d(2).eval()", "g(X)", "g.running_mean = torch.ones(2)", None),
    ("g = nn.GRU(2, 2)", "g(X)", "g.weight_ih_l0 = nn.Parameter(torch.ones(6, 2))", None),
    (
        "g = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True).eval().requires_grad_(False)",
        "g(X[None])",
        "g.norm1.eps = 1",
        None,
    ),
    ("class G(float): a = 1\ng = G()", "g.a", "g.a = 2", "del g.a"),
    ("", "list(net.parameters())", "net[0].more = nn.Parameter(X)", "del net[0].more"),
    ("", "backward()", "h = w.register_hook(same)", "h.remove()"),
    ("w.register_hook(same).remove()", "backward()", "h = w.register_hook(same)", "h.remove()"),
    ("", "net(X).sum().backward()", "h = w.register_post_accumulate_grad_hook(same)", "h.remove()"),
    (ADAM, "opt.step()", "opt.param_groups[0]['lr'] = 0.5", "opt.param_groups[0]['lr'] = 1e-3"),
    (ADAM, "opt.step()", "opt.state[w]['exp_avg'] = torch.ones(2, 2)", None),
    (ADAM, "opt.step()", "h = opt.register_step_pre_hook(same)", "h.remove()"),
    (
        "D = distributions.Distribution; old = D._validate_args",
        "distributions.Normal(X, X)",
        "D._validate_args = not old",
        "D._validate_args = old",
    ),
    (
        "t = distributions.AffineTransform(0.0, 1.0); n = distributions.Normal(X, X); t.inv",
        "distributions.TransformedDistribution(n, [t]).log_prob(X)",
        "t.scale = 2.0",
        "t.scale = 1.0",
    ),
]


@pytest.mark.parametrize("setup, body, change, undo", CHANGES)
def test_a_change_is_seen_until_it_is_undone(setup, body, change, undo):
    names = program(setup, body)
    watch = replayable(names["f"])
    changed = watch.test()
    assert [changed(), changed(), watch.differences()] == [False, False, []]
    exec(change, names)
    seen = [changed(), changed(), watch.test()(), bool(watch.differences())]
    exec(undo or "", names)
    assert seen == [True] * 4
    assert changed() is (undo is None)


@pytest.mark.parametrize(
    "setup, body, change",
    [
        ("", "o.gain", "o.unread = 1; o.new = 1; Base.default = 2; new = 1"),
        ("o.log = io.StringIO()", "same(o).method()", "o.unread = 1"),
        ("", "getattr(o, 'gain'), getattr(o, f'layer{1}')", "o.unread = 1"),
        ("", "o.gain if X is not None else o.unread + time.time()", "o.unread = 1"),
        ("p = Thing(); p.gain = 1", "same(p), o.gain", "p.gain = 2"),
        ("g = {'a': 1, 'b': 1}", "g['a'], g.get('a')", "g['b'] = g['c'] = 2"),
        ("g = [1, 2]", "g[0]", "g[1] = 3"),
        ("g = closure(1)", "g()", "g.__closure__[1].cell_contents = 2"),
        ("g, h = closure(1), closure(2)", "g(), h", "h.__closure__[0].cell_contents = 3"),
        ("net.calls = 0", "net.eval(); net(X); net.train()", "net.calls = 1; net.eval(); net.train()"),
        ("net.register_buffer('total', torch.ones(1)); net.rng = random.Random()", "net.total += 1", "net.new = 1"),
        ("", "backward()", "w.data.add_(1); w.grad = torch.ones(2, 2)"),
    ],
)
def test_what_is_not_read_is_no_change(setup, body, change):
    names = program(setup, body)
    changed = replayable(names["f"]).test()
    assert changed() is False
    exec(change, names)
    assert changed() is False


def test_a_store_that_the_interpreter_has_specialised_is_seen():
    names = program("def put(t, value): t.gain = value", "o.gain, o.unread, o.layer1")
    changed = replayable(names["f"]).test()
    for value in [1.0, 2.0] * 200:
        names["put"](names["o"], value)
        assert changed() is (value == 2.0)


@pytest.mark.parametrize(
    "setup, body",
    [
        *[("", f"{call}()") for call in ("time.time", "random.random", "np.random.rand", "datetime.datetime.now")],
        *[("", body) for body in ("random.uniform(0, 1)", "np.random.default_rng().random() < 0.01", "print(end='')")],
        *[("", body) for body in ("torch.manual_seed(0)", "torch.get_rng_state()", "os.getpid()", "os.urandom(1)")],
        *[("", body) for body in ("open(os.devnull).close()", "pathlib.Path(os.devnull).read_text()")],
        *[("", body) for body in ("np.datetime64('now')", "np.fromfile(os.devnull)", "torch.save(X, os.devnull)")],
        ("", "import time as t; t.time()"),
        ("", "from time import time as t; t()"),
        ("", "logging.getLogger('mine').error('')"),
        ("g = np.random.default_rng()", "g.random()"),
        ("g = np.random.default_rng().random", "g()"),
        ("o.rng = random.Random()", "same(o).rng.random()"),
        ("g = torch.Generator()", "g.manual_seed(0)"),
        ("g = functools.partial(time.time)", "g()"),
        ("g = [time.time]", "list(map(operator.call, g))"),
        ("g = itertools.count()", "next(g)"),
        ("g = itertools.count().__next__", "g()"),
        ("g = iter([1])", "\n for _ in g: pass"),
        ("g = (n for n in range(3))", "next(g)"),
        ("g = io.StringIO()", "g.write('')"),
        ("g = (ctypes.c_float * 2)()", "g[0]"),
        ("g = multiprocessing.Value('d')", "g.value"),
        ("g = contextvars.ContextVar('g')", "g.get(1)"),
        ("g = threading.local(); g.a = 1", "g.a"),
        ("g = weakref.proxy(o)", "g.gain"),
    ],
)
def test_what_cannot_be_watched_is_an_objection(setup, body):
    objection = follow(program(setup, body)["f"]).objection
    assert "(mine.py:" in objection and "could not be followed" not in objection


@pytest.mark.parametrize("call", ["time.time", "torch.random.seed"])
def test_an_objection_names_the_call_and_its_line(call):
    objection = follow(program("", f"{call}()")["f"]).objection
    assert objection == f"it calls {call}(), which may answer differently each time (mine.py:1)"


TRAIN = "opt.zero_grad(); net(X).sum().backward(); nn.utils.clip_grad_norm_(net.parameters(), 1.0); opt.step()"


@pytest.mark.parametrize(
    "setup, body",
    [
        ("", "sorted(zip(range(2), 'ab'.upper())), math.exp(1), dict.fromkeys('a'), f'{o.gain:.1f}', int('1')"),
        (
            "",
            "functools.reduce(operator.add, itertools.chain([1], [2])), collections.Counter('a'), max(n for n in [1])",
        ),
        ("g = np.ones(2)", "np.clip(np.exp(g) @ g, 0, 1), np.linalg.norm(g), g.mean(), np.float32(1), np.prod([1])"),
        ("", "\n with contextlib.ExitStack(), contextlib.suppress(KeyError), np.errstate(all='ignore'): {}[1]"),
        ("", "typing.cast(typing.Optional[int], 1), isinstance(o, int | collections.abc.Mapping), list[int]"),
        ("D = dataclasses.make_dataclass('D', 'a', frozen=True); d = D(1)", "dataclasses.replace(d, a=2) == D(2)"),
        ("E = enum.Enum('E', 'a b')", "E.a.value, E(1) is E['b'], E.b.name, list(E)"),
        ("T = typing.TypeVar('T')\nclass G(typing.Generic[T]): a = 1\ng = G()", "g.a, G()"),
        ("class G:\n a = functools.cached_property(lambda self: 1)\ng = G()", "g.a"),
        ("g = functools.lru_cache(8)(lambda text: text.split())", "g('a b')[0]"),
        ("g = gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 1, (2,)))", "g['a'].shape, g['a'].low[0], len(g)"),
        ("", "torch.einsum('ab->a', X).to(torch.device('cpu')), torch.finfo(X.dtype).eps, torch.Size([1])"),
        ("g = torch.Generator()", "torch.randn(2, generator=g), torch.ops.aten.add.Tensor(X, X), torch.linalg.norm(X)"),
        ("", "\n with torch.no_grad(), torch.autocast('cpu'): net(X)"),
        ("g = nn.TransformerEncoderLayer(2, 1, 4); h = nn.LSTM(2, 2)", "h(g(X))"),
        ("g = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))", "g(X)"),
        ("", "d = distributions.Categorical(logits=X); d.log_prob(d.sample()), d.entropy(), d.probs"),
        ("n = distributions.Normal(X, X)", "distributions.kl_divergence(distributions.Normal(X, X), n)"),
        ("", "distributions.Independent(distributions.Beta(X, X), 1).rsample()"),
        ("g = {}", "g['a'] = []; g['a'].append(1); del g['a']"),
        ("E = enum.IntEnum('E', 'a')", "E.a + 1, E.a.value"),
        ("", "o.gain += 1; o.gain -= 1"),
        *[(f"opt = torch.optim.{kind}(net.parameters(), 0.1)", TRAIN) for kind in ("SGD", "RMSprop", "Adam", "AdamW")],
        (f"{ADAM}; s = torch.optim.lr_scheduler.StepLR(opt, 1)", TRAIN),
    ],
)
def test_pure_code_can_be_replayed_once_it_is_warm(setup, body):
    function = program(setup, body)["f"]
    assert follow(function).objection is None
    changed = replayable(function).test()
    function()
    assert changed() is False


@pytest.mark.parametrize(
    "setup, body, name",
    [
        ("", "o.unread += 1", "o.unread"),
        ("", "same(o).new = X + 1", "o.new"),
        ("", "setattr(o, 'gain', 1)", "o.gain"),
        ("", "object.__setattr__(o, 'new', 1)", "o.new"),
        ("", "del o.gain", "o.gain"),
        ("", "Base.default += 1", "Base.default"),
        ("", "net.last = X + 1", "net.last"),
        ("g = 0", "global g; g += 1", "g"),
        ("def make(n):\n def g(): nonlocal n; n += 1\n return g\ng = make(0)", "g()", "n"),
        ("g = []", "g.append(1)", "g"),
        ("g = {'a': 1}", "g['a'] += 1", "g['a']"),
        ("g = collections.defaultdict(int)", "g['a']", "g['a']"),
        ("g = np.zeros(2)", "g[:1] += 1", "g"),
        ("opt = torch.optim.Adam(net.parameters())", TRAIN, "opt.state"),
    ],
)
def test_a_write_is_reported(setup, body, name):
    watch = follow(program(setup, body)["f"])
    assert watch.objection is None and watch.wrote.startswith(f"it changes `{name}` (mine.py:")


@pytest.mark.parametrize("callee", ["o.method", "functools.partial(Base.method, o)", "lambda: o.gain", "Net()"])
def test_any_callable_can_be_followed(callee):
    names = program("class Net(nn.Module):\n def forward(self, t=o): return t.gain", "pass")
    changed = replayable(eval(callee, names)).test()
    assert not changed()
    names["o"].gain = 2.0
    assert changed()


def test_arguments_and_temporaries_are_neither_watched_nor_kept():
    references = []

    def function(net, batch):
        made = types.SimpleNamespace(rows=[net(batch["x"])])
        return made.rows[0]

    net, batch = nn.Linear(2, 2), {"x": torch.ones(2)}
    watch = Watch(function, net)
    gc.disable()
    with watch.following():
        references += map(weakref.ref, (function(net, batch), batch["x"]))
    batch.clear()
    alive = [reference() for reference in references]
    gc.enable()
    assert alive == [None, None] and not watch.test()()


@pytest.mark.parametrize(
    "setup, body",
    [
        *[("", "o.gain"), ("", "o.default"), ("g = np.float64(1)", "g"), (SLOTS, "s.a"), ("g = closure(1)", "g()")],
        *[("g = [1.0]", "sum(g)"), ("g = dataclasses.make_dataclass('D', 'a', frozen=True)(1)", "g.a")],
        (ADAM + "; opt.param_groups[0]['lr'] = 1.0", "opt.step() or opt.param_groups[0]['lr']"),
    ],
)
def test_a_number_can_be_set_and_ignored(setup, body):
    function = program(setup, f"return {body}")["f"]
    watch = replayable(function)
    (place,) = (place for place in watch.places if place.holds_number and place.get() == 1)
    place.set(3.0)
    assert function() == place.get() == 3.0 and watch.differences() == [place] and place.holds_number
    later = replayable(function)
    watch.restore()
    assert function() == 1 and place in later.places
    assert later.test()() and not later.test(ignoring=[place])()
    place.set(True)
    assert not place.holds_number


def test_the_way_to_an_ignored_place_is_still_watched():
    names = program("", "o.default")
    watch = replayable(names["f"])
    changed = watch.test(ignoring=[place for place in watch.places if place.name == "Base.default"])
    names["Base"].default = 2.0
    assert not changed()
    names["o"].default = 2.0
    assert changed()


def test_added_tensors_are_watched():
    watch, tensor = replayable(lambda: None), torch.ones(2)
    watch.add_tensors([tensor])
    changed = watch.test()
    tensor += 1
    assert not changed()
    tensor.data = torch.ones(2)
    assert changed()


def test_a_recorder_can_pause_and_sees_nothing_of_the_watch():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            with paused():
                self.seen.append(function.__name__)
            return function(*args, **kwargs or {})

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            with paused(), paused():
                self.seen.append(time.time())
                return operation(*args, **kwargs or {})

    names = program("", "X.neg(), o.gain")
    functions, operations = Functions.seen, Operations.seen = [], []
    with Functions(), Operations():
        watch = follow(names["f"])
    assert (watch.objection, watch.wrote, len(operations)) == (None, None, 1)
    assert "neg" in functions and not {"data_ptr", "stride", "__get__"} & {*functions}
    names["o"].gain = 2.0
    assert watch.test()()


def test_an_error_passes_through_and_earlier_tracers_come_back():
    def tracer(*_):
        return None

    before = sys.gettrace(), sys.getprofile()
    sys.settrace(tracer), sys.setprofile(tracer)
    with pytest.raises(ZeroDivisionError):
        follow(lambda: 1 / 0)
    after = sys.gettrace(), sys.getprofile()
    sys.settrace(before[0]), sys.setprofile(before[1])
    assert after == (tracer, tracer) and gc.isenabled()
    with cProfile.Profile() as profile:
        replayable(lambda: None)
        math.gamma(1)
    assert any("gamma" in str(entry.code) for entry in profile.getstats())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "others",
    [(X.double(),), (X.T,), (X[:1],), (X.to("meta"),), (X.clone().requires_grad_(),), (nn.Parameter(X, False),)]
    + [(1.0,), (None,), (), (X, X), (X.to_sparse(),)],
)
def test_tensor_test(others, mode):
    tensor = torch.zeros(2, 2)
    test, reference = tensor_test([tensor]), weakref.ref(tensor)
    del tensor
    with mode():
        assert [test(X), test(*others), test(X), reference()] == [True, False, True, None]
    assert test(X) and not test(*others) and tensor_test([])()


def test_user_line_skips_libraries():
    layer = nn.Identity()
    layer.forward = user_line
    assert layer() == f"test_python_state.py:{sys._getframe().f_lineno}"


def test_torch_dynamo_is_never_imported():
    script = """
import sys, torch
from a2c_runtime.capture.python_state import Watch, tensor_test
net, x = torch.nn.Linear(2, 2), torch.ones(2)
watch = Watch(net)
with watch.following():
    net(x)
assert not watch.test()() and tensor_test([x])(x) and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])

"""Only the width x width matrix products of training, in cache and on every core: the ceiling for wide networks.

They run in ONNX Runtime, because NumPy's and PyTorch's slower kernels would set the ceiling too low.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime

from a2c_runtime.base.machine import cores
from benchmarks.workload import KeepGoing, Workload

ROWS, TILES_PER_CORE = 1024, 8
PRODUCT = """<ir_version: 8, opset_import: ["": 17]>
product (float[R, K] x, float[K, W] w) => (float[R, W] y) {y = MatMul(x, w)}"""


def product_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx.parser.parse_model(PRODUCT).SerializeToString(), options)


def train(workload: Workload, keep_going: KeepGoing) -> None:
    # A sample costs one product to act, and 3 a network in each epoch. PPO needs the old values beforehand.
    products = 1 + 6 * workload.update_epochs + (workload.algo == "ppo")
    session = product_session()
    inputs = {name: np.ones((rows, workload.width), np.float32) for name, rows in (("x", ROWS), ("w", workload.width))}

    def tiles(_: int) -> int:
        for _ in range(products * TILES_PER_CORE):
            session.run(None, inputs)
        return ROWS * TILES_PER_CORE

    with ThreadPoolExecutor(cores()) as threads:
        steps = 0
        while keep_going(steps):
            steps += sum(threads.map(tiles, range(cores())))

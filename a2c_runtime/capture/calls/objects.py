"""From LLVM IR to an object file for this CPU, by way of the cache."""

from collections.abc import Callable

import llvmlite.binding as llvm

from a2c_runtime.base.machine_code import host, target_machine
from a2c_runtime.capture.calls.cache import cached


def object_file(key: str, ir: Callable[[], str]) -> bytes:
    return cached(host() + key, lambda: _object_file(ir()))


def _object_file(ir: str) -> bytes:
    module, target = llvm.parse_assembly(ir), target_machine()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()  # the code is already in vectors, so a little tidying is enough
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)

"""Triton 3.6's interpreter takes `int()` of a one-element array for a run-time loop bound, which NumPy 2.4 rejects."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def patch_interpreter_loop_bounds():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1":
            interpreter = pytest.importorskip("triton.runtime.interpreter")
            original = interpreter._patch_lang_tensor

            def patch_tensor(tensor, scope):
                original(tensor, scope)
                scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

            patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        yield

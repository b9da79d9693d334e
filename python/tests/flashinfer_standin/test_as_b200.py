"""What engines ask of PyTorch once it reports a B200."""

import subprocess
import sys

import pytest

# In a process of its own, since torch.compile reads PyTorch's names once and for all.
PROGRAM = """
import torch, moebit.flashinfer

with moebit.flashinfer.as_b200():
    x = torch.randn(4, 8, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    compiled = torch.compile(lambda x: (x * 2).relu(), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), (x * 2).relu())
    assert torch.cuda.CUDAGraph | None
    assert torch.accelerator.current_device_index() == 0
    assert torch.cuda.get_device_capability() == (10, 0)
    assert not torch.cuda.get_device_properties(0).is_integrated
    assert torch.cuda.mem_get_info()[0] > 0
    assert isinstance(torch.Generator(), torch.Generator)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.ones(2, pin_memory=True).pin_memory().cuda().sum() == 2
    torch.accelerator.synchronize()
"""


def test_compilation_and_the_usual_questions_work():
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""The quantizers under batch_invariant=True, against FlashInfer's own CPU references of them."""

import os
import subprocess
import sys

import flashinfer
import pytest
import torch

# Run in a process of its own for the real package, which this one hides.
REFERENCES = """
import sys, torch
from flashinfer.batch_invariant.quantization import mx_reference, mx_spec, nvfp4_reference
x = torch.load(sys.argv[1])
torch.save([
    mx_reference.quantize_mx_reference(x, mx_spec.MXFP8)[:2],
    mx_reference.quantize_mx_reference(x, mx_spec.MXFP4)[:2],
    nvfp4_reference.quantize_reference(x[32:], 3.7)[:2],
    nvfp4_reference.quantize_reference(x[32:], 1 / 2688, per_token=True),
], sys.argv[1])
"""


def test_they_have_the_references_bits(tmp_path):
    random = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.arange(-135, 121)[:, None]
    x = (torch.randn(256, 512, generator=random) * sizes).bfloat16()
    x[31], x[128, :32], x[129, :32] = 0, 0, -0.0
    torch.save(x, path := tmp_path / "tensors.pt")
    offline = {"FLASHINFER_NO_DOWNLOAD": "1", "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", REFERENCES, path], env=os.environ | offline, check=True)
    made = [
        flashinfer.mxfp8_quantize(x, batch_invariant=True),
        flashinfer.mxfp4_quantize(x.float(), batch_invariant=True),
        # The recipe for NVFP4 flushes subnormals, and theirs does not.
        flashinfer.nvfp4_quantize(x[32:], 3.7, batch_invariant=True),
        flashinfer.nvfp4_quantize(
            x[32:], 1 / 2688, per_token_activation=True, batch_invariant=True
        ),
    ]
    for form, (ours, theirs) in enumerate(zip(made, torch.load(path), strict=True)):
        for got, expected in zip(ours, theirs, strict=True):
            got, expected = (t.flatten().view(torch.uint8) for t in (got, expected))
            assert torch.equal(got, expected), (
                form,
                (got != expected).nonzero()[[0, -1]],
                len(got),
            )
    with pytest.raises(ValueError, match="auto"):
        flashinfer.mxfp8_quantize(x, backend="cuda", batch_invariant=True)

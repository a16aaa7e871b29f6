"""The README's PyTorch example. Run it with: python examples/torch_module.py"""

import torch

import lockstep

module = torch.nn.TransformerEncoderLayer(32, 4, batch_first=True).eval()
x = torch.randn(2, 8, 32)
result = lockstep.compare_backends(module, x, backends=["inductor", "onnxruntime"])
result.assert_all_close()

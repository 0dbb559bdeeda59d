"""`torch.nn.TransformerEncoderLayer`, timed in a process of its own, which may be another Python's.

It reads one JSON request per line and answers with one.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import timer


class TorchPeer:
    """The benchmark's side of the conversation."""

    def __init__(self, python: str) -> None:
        self.process = subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.version = self._answer()

    def _answer(self):
        if not (line := self.process.stdout.readline()):
            sys.exit("The PyTorch process ended. Install the peers extra, or pass --torch-python or --no-torch.")
        return json.loads(line)

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._answer()

    def load(self, arrays: dict[str, np.ndarray], **settings) -> tuple[np.ndarray, np.ndarray]:
        """Build the layer, and return its output and the gradient in x."""
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "in.npz"), **arrays)
            self.ask(folder=folder, **settings)
            return np.load(Path(folder, "y.npy")), np.load(Path(folder, "dx.npy"))

    def timer(self, name: str):
        return lambda calls: self.ask(time=name, calls=calls)


def build(folder: str, heads: int, causal: bool, device: str, dtype: str) -> dict:
    import torch

    arrays = {name: torch.from_numpy(x).to(device) for name, x in np.load(Path(folder, "in.npz")).items()}
    kind = getattr(torch, dtype)
    torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.
    x, cotangent = arrays.pop("x").to(kind).requires_grad_(), arrays.pop("cotangent").to(kind)
    mask = arrays.pop("allowed", None)
    mask = None if mask is None else torch.zeros(mask.shape, dtype=kind, device=device).masked_fill(~mask, -torch.inf)
    d = x.shape[-1]
    layer = torch.nn.TransformerEncoderLayer(d, heads, 4 * d, dropout=0.0, batch_first=True, device=device, dtype=kind)
    layer.load_state_dict(arrays)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def forward(training: bool):
        # Evaluation mode takes PyTorch's fused "fast path"; training mode takes its flash attention.
        layer.train(training)
        with torch.inference_mode():
            y = layer(x, mask, is_causal=causal)
        wait()
        return y

    def backward():
        layer.train()
        grads = torch.autograd.grad(layer(x, mask, is_causal=causal), [x, *layer.parameters()], cotangent)
        wait()
        return grads[0]

    np.save(Path(folder, "y.npy"), forward(True).float().cpu().numpy())
    np.save(Path(folder, "dx.npy"), backward().float().cpu().numpy())
    return {"train": timer(lambda: forward(True)), "eval": timer(lambda: forward(False)), "backward": timer(backward)}


if __name__ == "__main__":
    import torch

    print(json.dumps(torch.__version__), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if "folder" in request:
            timers = build(**request)
        print(json.dumps(timers[request["time"]](request["calls"]) if "time" in request else None), flush=True)

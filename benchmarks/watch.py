"""What `opconform watch` costs a training program, as ratios to the same program run alone.

    python benchmarks/watch.py [resnet] [transformer] [tiny]

A judged step counts until its last verdict is in: it is the extra time of the whole command, divided by the number of
judged steps. The other steps are timed by the program itself, once all judging is over.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MODELS = ("resnet", "transformer", "tiny")
#: The default judges so many steps.
JUDGED = 3
ROUNDS = 3
#: The families that leave out the optimiser's step, which is elementwise.
LAYERS = "conv,pool,norm,activation,linalg,attention,indexing,loss"


def train(name, idle_steps):
    """The watched program. It prints the median time of its last steps."""
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return F.relu(x + super().forward(x))

    def conv(channels_in, channels_out, stride=1):
        return nn.Conv2d(channels_in, channels_out, 3, stride, 1, bias=False), nn.BatchNorm2d(channels_out)

    def stage(channels_in, width):
        return (*conv(channels_in, width, 2), nn.ReLU(), Residual(*conv(width, width), nn.ReLU(), *conv(width, width)))

    torch.manual_seed(0)
    if name == "resnet":
        stages = (*stage(3, 64), *stage(64, 128), *stage(128, 256), *stage(256, 512))
        model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100))
        batch = torch.randn(8, 3, 96, 96)
    else:
        width, length = (384, 128) if name == "transformer" else (32, 16)
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(1000, width), *layers, nn.Linear(width, 100), nn.Flatten(0, 1))
        batch = torch.randint(1000, (8, length))
    optimiser, seconds = torch.optim.AdamW(model.parameters(), 1e-4), []
    for step in range(JUDGED + idle_steps):
        while step == JUDGED and is_judging():
            time.sleep(0.2)
        began = time.perf_counter()
        scores = model(batch)
        optimiser.zero_grad()
        F.cross_entropy(scores, torch.randint(100, scores.shape[:1])).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - began)
    print(statistics.median(seconds[-idle_steps:]))


def is_judging():
    """Whether any other process of the command is using a core."""
    import psutil

    others = [each for each in psutil.Process().parent().children(recursive=True) if each.pid != os.getpid()]
    before = sum(sum(each.cpu_times()[:2]) for each in others)
    time.sleep(0.2)
    return sum(sum(each.cpu_times()[:2]) for each in others) - before > 0.05


def run(name, idle_steps, watch=None):
    """The seconds of the whole command, and of one of its last steps. `watch` holds that command's options."""
    with tempfile.TemporaryDirectory() as out:
        prefix = [] if watch is None else ["-m", "opconform", "watch", "--out", out, *watch]
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *prefix, __file__, "--train", name, str(idle_steps)], capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
    if done.returncode != (2 if "--steps" in (watch or ()) else 0):
        sys.exit(done.stderr)
    return seconds, float(done.stdout)


def main():
    print(f"{'model':<12}{'step alone':>12}{'judged step':>14}{'layers only':>14}{'other steps':>14}")
    for name in sys.argv[1:] or MODELS:
        rounds = []
        for _ in range(ROUNDS):
            idle = 200 if name == "tiny" else 10
            alone, watched = run(name, idle)[1], run(name, idle, [])[1]
            unjudged = run(name, 0, ["--steps", "1000"])[0]
            extras = [run(name, 0, options)[0] - unjudged for options in ([], ["--op", LAYERS])]
            rounds.append((alone, *(1 + extra / JUDGED / alone for extra in extras), watched / alone))
        alone, judged, layers, others = map(statistics.median, zip(*rounds))
        print(f"{name:<12}{1000 * alone:>9.0f} ms{judged:>13.1f}x{layers:>13.1f}x{others:>13.2f}x", flush=True)


if __name__ == "__main__":
    train(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--train"] else main()

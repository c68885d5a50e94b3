"""Train candidates for `proposed`, and write each one's weights as NAME.npz. A killed run resumes."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from candidates import CANDIDATES
from pool import load_pool
from targets import CachedTargets, OnlineTargets
from trainer import Trainer

from featboost.backbones.initializers import UNIT
from featboost.system import get_cache_directory, write_atomically

_CHECKPOINT_INTERVAL = 500
_WARMUP_STEPS = 100


def train_students(
    trainers: dict[str, Trainer],
    source: OnlineTargets,
    step_count: int,
    batch_size: int,
    checkpoint_path: Path,
) -> None:
    """Train all students on the same batches, so that the teachers run once for all of them."""
    first_step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=source.pixels.device)
        first_step = checkpoint["step"]
        for name, trainer in trainers.items():
            trainer.load_state(checkpoint[name])
    start_time = time.perf_counter()
    for step in range(first_step, step_count):
        torch.manual_seed(step)
        rate_factor = min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / step_count))
        pixels, targets = source.sample_batch(batch_size)
        # Students see another brightness, so that clipped highlights do not move their features.
        gains = torch.empty(batch_size, 1, 1, 1, device=pixels.device).uniform_(0.85, 1.2)
        pixels = (pixels * gains).clamp_(max=255).to(torch.uint8)
        losses = [trainer.step(pixels, targets, rate_factor) for trainer in trainers.values()]
        if (step + 1) % _CHECKPOINT_INTERVAL == 0:
            states = {name: trainer.get_state() for name, trainer in trainers.items()}
            with write_atomically(checkpoint_path) as partial_path:
                torch.save({"step": step + 1, **states}, partial_path)
            seconds = time.perf_counter() - start_time
            print(f"step {step + 1}, {seconds:.0f} s, losses", *(f"{loss:.3f}" for loss in losses))


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidates", nargs="*", choices=CANDIDATES, default=["wide"])
    parser.add_argument("--directory", type=Path, help="for the pool, checkpoints and weights")
    parser.add_argument("--images", type=int, default=48_000 if is_gpu else 15_360)
    parser.add_argument("--steps", type=int, default=12_000 if is_gpu else 32_000)
    parser.add_argument("--batch-size", type=int, default=256 if is_gpu else 48)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)

    directory = args.directory or get_cache_directory("pretraining")
    pixels = torch.from_numpy(load_pool(directory, args.images, args.threads)).to(device)
    candidates = {name: CANDIDATES[name] for name in args.candidates}
    teachers = sorted({name for candidate in candidates.values() for name in candidate.teachers})
    source = (
        OnlineTargets(pixels, teachers) if is_gpu else CachedTargets(pixels, teachers, directory)
    )
    _, example = source.sample_batch(2)
    trainers = {name: Trainer(candidate, example, device) for name, candidate in candidates.items()}
    checkpoint_path = directory / f"checkpoint-{'+'.join(candidates)}-{args.steps}.pt"
    train_students(trainers, source, args.steps, args.batch_size, checkpoint_path)
    for name, trainer in trainers.items():
        print(directory / f"{name}.npz")
        np.savez(
            directory / f"{name}.npz", *trainer.student.quantize_weights(pixels[:3000:3], UNIT)
        )


if __name__ == "__main__":
    main()

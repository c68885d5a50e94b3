"""The networks and losses that the search compares."""

from dataclasses import dataclass

# The kernel size, stride and filter count of each convolution, by stage.
type Stages = tuple[tuple[tuple[int, int, int], ...], ...]

WIDE: Stages = (
    ((4, 4, 32),),
    ((3, 2, 64), (3, 1, 64)),
    ((3, 2, 128), (3, 1, 128), (3, 1, 128), (1, 1, 256)),
    ((3, 2, 192), (1, 1, 512)),
)
NARROW: Stages = (
    ((4, 4, 32),),
    ((3, 2, 48), (3, 1, 48)),
    ((3, 2, 96), (3, 1, 96), (3, 1, 96), (1, 1, 256)),
    ((2, 2, 192), (1, 1, 512)),
)
LATE: Stages = (
    ((4, 4, 32),),
    ((3, 2, 64),),
    ((3, 2, 128), (3, 1, 128), (1, 1, 256)),
    ((2, 2, 192), (3, 1, 192), (1, 1, 512)),
)
BOTTLENECK: Stages = (
    ((4, 4, 32),),
    ((3, 2, 64), (1, 1, 64)),
    ((3, 2, 128), (1, 1, 64), (3, 1, 128), (1, 1, 64), (3, 1, 128), (1, 1, 256)),
    ((2, 2, 192), (1, 1, 512)),
)


@dataclass(frozen=True)
class Candidate:
    """A student network. `pooled_weight` scales the loss on the teachers' pooled features."""

    stages: Stages
    teachers: tuple[str, ...] = ("dinov2-small", "resnet50", "mobilenet")
    pooled_weight: float = 1


CANDIDATES = {
    "wide": Candidate(WIDE),
    "narrow": Candidate(NARROW),
    "late": Candidate(LATE),
    "bottleneck": Candidate(BOTTLENECK),
    "narrow-unpooled": Candidate(NARROW, pooled_weight=0),
    "narrow-pooled": Candidate(NARROW, pooled_weight=4),
    "narrow-base": Candidate(NARROW, ("dinov2-base", "resnet50", "mobilenet")),
    "narrow-resnet": Candidate(NARROW, ("resnet50", "mobilenet")),
}

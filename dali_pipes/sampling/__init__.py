"""Which samples come when, on which rank, and with which random numbers."""

from dali_pipes.sampling.blocks import Blocks
from dali_pipes.sampling.clips import ClipOptions, Clips
from dali_pipes.sampling.order import BatchOrder, Order, Sharding, Step
from dali_pipes.sampling.parts import Parts, Tiling
from dali_pipes.sampling.progress import Cursor, Progress
from dali_pipes.sampling.rng import BatchRng
from dali_pipes.sampling.schedule import MixSchedule, Schedule, ShuffleSchedule, Steps

"""Hugging Face's `Trainer`, for loaders."""

import itertools
import math
from typing import Any

from dali_pipes.errors import DaliPipesError, OptionError
from dali_pipes.sampling import Cursor
from dali_pipes.wrappers.loader import Loader, copy_of
from dali_pipes.wrappers.runtime.timeline import Timeline

try:
    import transformers
except ModuleNotFoundError as error:
    raise DaliPipesError("Trainer needs transformers: install the extra 'trainer'.") from error
if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise DaliPipesError(
        f"transformers {transformers.__version__} cannot resume a Loader; upgrade it, as the extra "
        "'trainer' does."
    )


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be loaders that give dicts.

    A loader shards itself, and is not sharded again. Its batch size must be the one that the
    training arguments name. For another kind of trainer, write `class Mine(dp.Trainer, Other)`.

    Examples:
        >>> output = {"pixel_values": "image", "labels": "label"}
        >>> train = dp.Loader(store, 32, train=True, transforms=recipe, output=output)
        >>> dp.Trainer(model, arguments, train_dataset=train).train()
    """

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        if not loader.frozen_config.train:
            raise OptionError("Give the training loader train=True, so that ranks stay together.")
        return _checked(loader, "train", self.args.train_batch_size)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        updates = math.ceil(len(dataloader) / self.args.gradient_accumulation_steps)
        config, epoch = dataloader.frozen_config, self.state.global_step // updates
        steps, cursor = config.schedule.copy().begin(Cursor(epoch))
        *_, last = itertools.islice(steps.steps(config.sharding(), cursor), num_batches)
        dataloader.load_state_dict(dataloader.state_dict() | Cursor(epoch, last.stop)._asdict())
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        every: Any = self.eval_dataset
        chosen = every[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if not isinstance(chosen := every if chosen is None else chosen, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._gatherable(chosen)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._gatherable(test_dataset)

    def _gatherable(self, loader: Loader) -> Loader:
        """A copy whose batches all ranks can gather, in the store's order."""
        _checked(loader, "eval", self.args.eval_batch_size)
        if loader.batch_sampler is not None or loader.frozen_config.schedule.shard:
            raise OptionError("Trainer cannot gather batches that a sampler makes or shards.")
        return copy_of(loader, Timeline(), even_batches=True)


def _checked(loader: Loader, use: str, batch_size: int) -> Loader:
    config = loader.frozen_config
    if config.output is None and config.batch_transform is None:
        raise OptionError(
            "Trainer needs batches that are dicts; give the loader "
            "output={'pixel_values': 'image', 'labels': 'label'}."
        )
    if loader.batch_size not in (None, batch_size):
        raise OptionError(
            f"The loader has batch_size={loader.batch_size}, but per_device_{use}_batch_size "
            f"gives {batch_size}; make them the same."
        )
    return loader

"""Hugging Face's `Trainer`, for loaders."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dali_pipes.errors import DaliPipesError, OptionError
from dali_pipes.sampling import Cursor
from dali_pipes.wrappers.loader import Loader, copy_of
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.runtime.transfer import map_tensors

try:
    import transformers
    from accelerate.utils import gather_object
except ModuleNotFoundError as error:
    raise DaliPipesError("Trainer needs transformers: install the extra 'trainer'.") from error
if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise DaliPipesError(
        f"transformers {transformers.__version__} cannot resume a Loader; upgrade it, as the extra "
        "'trainer' does."
    )


class _ListedLabels:
    """Labels that are a list with a dict for each sample, as objects are.

    `transformers` gathers, joins and cuts labels along the first axis of each tensor in them, which
    would mix up the samples' objects. So it gets each sample's number in their place.
    """

    def __init__(self) -> None:
        self._samples: list[object] = []
        #: Their indices in a tuple of labels. None stands for the labels as a whole.
        self._indices: set[int | None] = set()

    def numbered(
        self, labels: object, device: torch.device, rank: int, index: int | None = None
    ) -> object:
        """A batch's labels, with a number in the place of each dict."""
        if isinstance(labels, tuple):
            return tuple(self.numbered(part, device, rank, i) for i, part in enumerate(labels))
        if not (isinstance(labels, list) and isinstance(labels[0], dict)):
            return labels
        first = len(self._samples) + rank * len(labels)
        self._samples += gather_object(map_tensors(labels, lambda tensor: tensor.cpu().numpy()))
        self._indices.add(index)
        return torch.arange(first, first + len(labels), device=device)

    def restored(self, labels: Any, index: int | None = None) -> object:
        """The gathered labels, with the dicts back in the place of their numbers."""
        if isinstance(labels, tuple):
            return tuple(self.restored(part, i) for i, part in enumerate(labels))
        if isinstance(labels, list):  # of batches
            return [self.restored(batch, index) for batch in labels]
        if labels is None or index not in self._indices:
            return labels
        return [self._samples[number] for number in labels.tolist()]


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose datasets may be loaders that give dicts.

    A loader shards itself, and is not sharded again. Its batch size must be the one that the
    training arguments name. For another kind of trainer, write `class Mine(dp.Trainer, Other)`.

    Examples:
        >>> output = {"pixel_values": "image", "labels": "label"}
        >>> train = dp.Loader(store, 32, train=True, transforms=recipe, output=output)
        >>> dp.Trainer(model, arguments, train_dataset=train).train()
    """

    compute_metrics: Callable[..., dict[str, float]] | None
    _listed: _ListedLabels | None = None

    def get_train_dataloader(self) -> Iterable[object]:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        if not loader.frozen_config.batching.train:
            raise OptionError("Give the training loader train=True, so that ranks stay together.")
        return _checked(loader, "train", self.args.train_batch_size)

    def get_resumed_dataloader(
        self, dataloader: Iterable[object], num_batches: int
    ) -> Iterable[object]:
        if not isinstance(dataloader, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        updates = math.ceil(len(dataloader) / self.args.gradient_accumulation_steps)
        config, epoch = dataloader.frozen_config, self.state.global_step // updates
        steps, cursor = config.schedule.copy().begin(Cursor(epoch))
        *_, last = itertools.islice(steps.steps(config.sharding(), cursor), num_batches)
        dataloader.load_state_dict(dataloader.state_dict() | Cursor(epoch, last.stop)._asdict())
        return dataloader

    def get_eval_dataloader(self, eval_dataset: object = None) -> Iterable[object]:
        if eval_dataset is None:
            chosen = self.eval_dataset
        elif isinstance(eval_dataset, str):
            chosen = self.eval_dataset[eval_dataset]
        else:
            chosen = eval_dataset
        if not isinstance(chosen, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._gatherable(chosen)

    def get_test_dataloader(self, test_dataset: object) -> Iterable[object]:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._gatherable(test_dataset)

    def evaluation_loop(
        self, dataloader: object, *arguments: object, **options: object
    ) -> transformers.trainer_utils.EvalLoopOutput:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        listed = self._listed = _ListedLabels()
        users_metrics = self.compute_metrics

        def compute_metrics(
            prediction: transformers.EvalPrediction, **more: object
        ) -> dict[str, float]:
            assert users_metrics
            labels = prediction.label_ids = listed.restored(prediction.label_ids)
            prediction.elements = (prediction.predictions, labels, *prediction.elements[2:])
            return users_metrics(prediction, **more)

        self.compute_metrics = compute_metrics if users_metrics else None
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.compute_metrics, self._listed = users_metrics, None
        return output._replace(label_ids=listed.restored(output.label_ids))

    def prediction_step(
        self, *arguments: object, **options: object
    ) -> tuple[object, object, object]:
        loss, logits, labels = super().prediction_step(*arguments, **options)
        if self._listed is not None:
            labels = self._listed.numbered(labels, self.args.device, self.args.process_index)
        return loss, logits, labels

    def _gatherable(self, loader: Loader) -> Loader:
        """A copy whose batches all ranks can gather, in the store's order."""
        _checked(loader, "eval", self.args.eval_batch_size)
        if loader.batch_sampler is not None or loader.frozen_config.schedule.shard:
            raise OptionError("Trainer cannot gather batches that a sampler makes or shards.")
        return copy_of(loader, loader.frozen_config.with_batching(even_batches=True), Timeline())


def _checked(loader: Loader, use: str, batch_size: int) -> Loader:
    delivery = loader.frozen_config.delivery
    if delivery.output is None and delivery.batch_transform is None:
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

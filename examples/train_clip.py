"""Train a CLIP model on images and captions that are streamed from an object store.

    dali-pipes convert webdataset 'shards/{000..099}.tar' s3://bucket/pairs --short-side 256
    python examples/train_clip.py s3://bucket/pairs

Any store with a text field works; name the field with --text. Captions are read as UTF-8 bytes, so
that no tokenizer is downloaded. A real tokenizer would go into `tokenized`.
"""

import argparse

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import dali_pipes as dp
from dali_pipes import transforms as T

WIDTH, LENGTH, START = 256, 96, 256


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.images = torchvision.models.resnet18(num_classes=WIDTH)
        self.tokens = nn.Embedding(START + 1, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.texts = nn.TransformerEncoder(layer, 4)
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """How well each image fits each caption."""
        texts = self.texts(self.tokens(tokens) + self.positions, src_key_padding_mask=tokens == 0)
        return self.log_scale.exp() * normalize(self.images(images)) @ normalize(texts[:, 0]).T


def tokenized(batch: tuple) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs on the loader's thread, which also moves the tokens to the device."""
    images, captions = batch
    tokens = torch.zeros(len(captions), LENGTH, dtype=torch.int64)
    for row, caption in zip(tokens, captions, strict=True):
        text = caption if isinstance(caption, str) else " ".join(caption)
        ids = [START, *text.encode()][:LENGTH]
        row[: len(ids)] = torch.tensor(ids)
    return images, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="the store")
    parser.add_argument("--text", default="captions", help="the field with the captions")
    parser.add_argument("--cache-gib", type=int, default=20)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()

    loader = dp.Loader(
        dp.Store(args.url, stream=True, cache_limit=args.cache_gib * 2**30),
        args.batch_size,
        train=True,
        drop_last=True,
        transforms=[T.RandomResizedCrop(args.size, (0.9, 1)), T.Normalize([0.45] * 3, [0.27] * 3)],
        target=args.text,
        batch_transform=tokenized,
    )
    model = Clip().to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    pairs = torch.arange(args.batch_size, device=loader.device)
    for epoch in range(args.epochs):
        for step, (images, tokens) in enumerate(loader):
            scores = model(images, tokens)
            loss = (cross_entropy(scores, pairs) + cross_entropy(scores.T, pairs)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")
    print(loader.stats)


if __name__ == "__main__":
    main()

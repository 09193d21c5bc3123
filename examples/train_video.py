"""Train torchvision's R3D-18 on videos in class folders, and score each from several clips.

    python examples/train_video.py data/videos

The store keeps each video's own packets, so it is about the size of the source.
"""

import argparse

import torch
from torchvision.models.video import r3d_18

import dali_pipes as dp
from dali_pipes import transforms as T


@torch.no_grad()
def accuracy(model: torch.nn.Module, loader: dp.Loader) -> float:
    """Adds up the scores of each video's clips, and of each clip's three crops."""
    model.eval()
    videos = loader.store
    scores = torch.zeros(len(videos), len(videos.classes), device=loader.device)
    for crops, rows in loader:
        scores.index_add_(0, rows, sum(model(clips).softmax(1) for clips in crops))
    return float((scores.argmax(1).cpu().numpy() == videos.labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", help="a folder of videos for each class")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()

    store = dp.convert("video-folder", args.root, codec="source", audio=False)
    training, held_out = store.split(0.2, stratify="label")
    clips = {"frames_per_clip": args.frames, "frame_rate": 15, "output_format": "CTHW"}
    normalize = T.Normalize([0.45] * 3, [0.225] * 3)
    recipe = [T.RandomResizedCrop(args.size, (0.4, 1)), T.RandomHorizontalFlip(), normalize]
    train = dp.Loader(training, args.batch_size, train=True, transforms=recipe, **clips)
    recipe = [T.Resize(args.size), T.ThreeCrop(args.size), normalize]
    val = dp.Loader(
        held_out, args.batch_size, transforms=recipe, target="index", clips_per_video=4, **clips
    )

    model = r3d_18(num_classes=len(store.classes)).to(train.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for epoch in range(args.epochs):
        model.train()
        for videos, labels in train:
            loss = torch.nn.functional.cross_entropy(model(videos), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: {accuracy(model, val):.1%} of {len(held_out)} videos are right")


if __name__ == "__main__":
    main()

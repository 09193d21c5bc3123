"""Which files hold images, by their names."""

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".jp2",
    ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".mpo", ".apng",
    ".j2k", ".j2c", ".jpx", ".jpf", ".tga", ".pcx", ".qoi", ".dib",
)  # fmt: skip
#: The files that only the kind `dense` reads.
DENSE_EXTENSIONS = (".npy", ".npz", ".flo", ".pfm")
VIDEO_EXTENSIONS = (
    ".mp4", ".avi", ".mkv", ".webm", ".mov", ".m4v", ".mpg", ".mpeg",
    ".ts", ".flv", ".wmv", ".ogv", ".3gp",
)  # fmt: skip


def is_image_name(name: str) -> bool:
    return name.rstrip().lower().endswith(EXTENSIONS)


def is_raster_name(name: str) -> bool:
    return name.rstrip().lower().endswith(EXTENSIONS + DENSE_EXTENSIONS)


def is_list_name(name: str) -> bool:
    """Whether it may be a text file that lists images with their labels."""
    return name.lower().endswith((".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml"))


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_EXTENSIONS)

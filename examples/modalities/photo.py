"""An image modality: the last study of kind `photo`, such as a photograph of a wound."""

from PIL import Image, ImageOps

from vitimm_core import BadFile, Stay, check_limit, hookimpl

IMAGE_SIZE = 384


@hookimpl
def load(stay: Stay) -> Image.Image | None:
    study = stay.last_study("photo")
    if study is None:
        return None
    try:
        with Image.open(study.path) as photo:
            check_limit("pixels", photo.width * photo.height, study.path)
            # Resize here, because the result of `load` is cached. Padding preserves the aspect ratio.
            resized = ImageOps.pad(ImageOps.exif_transpose(photo).convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE))
    except (OSError, Image.DecompressionBombError) as error:
        raise BadFile(study.path, f"it cannot be read as an image ({error}).") from error
    resized.info.clear()
    return resized


@hookimpl
def render(data: Image.Image) -> Image.Image:
    return data

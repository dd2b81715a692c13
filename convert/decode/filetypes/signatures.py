"""What a file that cannot be decoded is, judged by its first bytes, as the reason to skip it."""

import re

CAMERA_RAW = "a camera's raw file"
_HDR_CURVES = {16: "PQ", 18: "HLG"}  # By their numbers in ITU-T H.273.
_DAMAGED = rb"\xff\xd8|\x89PNG|II[*+]\0|MM\0[*+]|GIF8|RIFF....WEBP|....ftypavi[fs]|....jP  "
_OTHER_IMAGES = {
    rb"8BPS": "a Photoshop image",
    rb"v/1\x01": "an OpenEXR image",
    rb".{128}DICM": "a DICOM image",
    rb"SIMPLE  =": "a FITS image",
    rb"\0\0\x01\0.\0": "a Windows icon",
    rb"qoif": "a QOI image",
    rb"DDS ": "a DDS texture",
    rb"II\xbc": "a JPEG XR image",
    rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|\0MRM|FOVb|II....HEAPCCDR": CAMERA_RAW,
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!DOCTYPE )?svg": "an SVG drawing",
}
_NO_IMAGES = {
    rb"%PDF": "a PDF document",
    rb"....ftyp|RIFF....(AVI |WAVE)|\x1aE\xdf\xa3": "a video or a sound",
    rb"PK\x03\x04": "a zip archive",
    rb"\x1f\x8b": "a file compressed with gzip",
    rb"\x93NUMPY": "a NumPy array",
    rb"\0\x05\x16\x07": "macOS's metadata about another file",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the images with: git lfs pull",
}


def unsupported(what: str) -> str:
    return f"it is {what}, which is not supported. Save it as an ordinary PNG or JPEG"


def why_hdr(transfer: int | None) -> str | None:
    """The codes of an HDR curve are not levels. Taken for levels, they give a dull image."""
    if transfer not in _HDR_CURVES:
        return None
    return unsupported(f"an HDR image in the {_HDR_CURVES[transfer]} curve")


def why_unreadable(data: bytes) -> str:
    head = data[:1024]
    if re.match(_DAMAGED, head, re.DOTALL):
        return "the image is truncated or damaged in its header"
    for signature, what in _OTHER_IMAGES.items():
        if re.match(signature, head, re.DOTALL):
            return unsupported(what)
    for signature, what in _NO_IMAGES.items():
        if re.match(signature, head, re.DOTALL):
            return f"it is not an image, but {what}"
    return f"it is not an image: it begins with {data[:16]!r}"

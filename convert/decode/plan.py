"""What is to become of one image, as far as its header tells. Every decoder follows this."""

from typing import NamedTuple

from convert.catalog import ENCODE_TYPES
from convert.decode import buckets, geometry, levels, metadata, srgb
from convert.decode.filetypes import webp
from convert.decode.geometry import Placement, Size
from convert.decode.header import Header, read_header
from convert.errors import BadImageError, DroppedError
from convert.picture import Pixels, Shape
from convert.settings import ImagePolicy


class Leader(NamedTuple):
    """A sample's main image, which its other images follow."""

    header: Header
    placement: Placement


class Plan(NamedTuple):
    """Keep the file, or decode it to a placement."""

    policy: ImagePolicy
    header: Header
    keeps_file: bool
    """The decoder then only checks it, and may find that it has to be decoded after all."""
    placement: Placement
    reduction: int = 1
    """The factor by which a JPEG is reduced as it is decoded."""
    conversion: srgb.Conversion | None = None
    file_type: str = ""
    """The extension of the type in which it is encoded again, if it is."""
    leader: Leader | None = None
    turn: int = 1
    """Its leader's orientation, if it has none of its own and must be turned likewise."""

    @property
    def upright(self) -> Size:
        return self.header.size[::-1] if self.turn >= 5 else self.header.upright

    @property
    def shape(self) -> Shape:
        width, height = self.placement.canvas
        return 1 if self.policy.gray else 3, height, width

    @property
    def decodes_gray(self) -> bool:
        """A profile's conversion may need the colours first."""
        return self.policy.gray and not srgb.needs_colour(self.conversion)

    def placement_in(self, decoded: Size) -> Placement:
        """For pixels that were reduced, or turned in a way that the header did not show."""
        if decoded == self.upright:
            return self.placement
        if self.header.kind == "JPEG":
            return geometry.within(self.placement, self.upright, decoded)
        return _place(self.policy, decoded)


def plan_file(
    policy: ImagePolicy, name: bytes, data: bytes, header: Header, leader: Leader | None = None
) -> Plan:
    """Raises BadImageError for a file that makes no record."""
    if header.refusal:
        raise BadImageError(header.refusal)
    geometry.check_pixels(header.size)
    if leader:
        plan = _following(policy, data, header, leader)
    else:
        plan = Plan(policy, header, True, _place(policy, header.upright))
    if policy.pad_value is not None:
        return plan._replace(keeps_file=False, file_type="png")
    source, target, canvas = plan.placement
    stays = not policy.resize or source[2:] == target[2:] == canvas == header.size
    if not (stays and plan.turn == 1 and _can_keep(policy, name, data, header)):
        return without_keeping(plan, name, data)
    if policy.for_transform:  # Which sees it in sRGB, and may change it.
        return without_keeping(plan, name, data)._replace(keeps_file=True)
    return plan


def _place(policy: ImagePolicy, size: Size) -> Placement:
    """Of a sample's main image. Raises DroppedError if the user does not want one of that size."""
    if policy.min_size and min(size) < policy.min_size:
        reason = f"it is {size[0]}x{size[1]}, under --min-size {policy.min_size}"
        raise DroppedError("min_size", reason)
    if policy.max_aspect and max(size) / min(size) > policy.max_aspect:
        reason = f"it is {size[0]}x{size[1]}, over --max-aspect {policy.max_aspect:g}"
        raise DroppedError("max_aspect", reason)
    if policy.fit == "bucket":
        step, sides = policy.bucket_step, policy.bucket_sides
        return buckets.place(size, policy.resize, step, sides, policy.upscale)
    return geometry.place(size, policy.resize, policy.fit, policy.upscale)


def _following(policy: ImagePolicy, data: bytes, header: Header, leader: Leader) -> Plan:
    """Only its size can show that it was made of the upright image, and needs no turn."""
    stored, upright, turn = leader.header.size, leader.header.upright, leader.header.orientation
    fits_stored, fits_upright = (geometry.is_similar(header.size, s) for s in (stored, upright))
    is_upright = header.size == upright != stored or (fits_upright and not fits_stored)
    if header.orientation != 1 or policy.box_frame == "upright" or is_upright:
        turn = 1
    is_mask = policy.pad_value is not None
    if header.by_kernel and (is_mask or turn != 1):
        header = read_header(data)
    plan = Plan(policy, header, True, leader.placement, leader=leader, turn=turn)
    if (size := plan.upright) == upright:
        return plan
    if is_mask or (policy.resize and not geometry.is_similar(size, upright)):
        raise BadImageError(
            f"it is {size[0]}x{size[1]}, but the image is {upright[0]}x{upright[1]}"
        )
    if policy.resize:
        return plan._replace(placement=geometry.within(leader.placement, upright, size))
    return plan._replace(placement=geometry.cut_to(size, size))


def without_keeping(plan: Plan, name: bytes, data: bytes) -> Plan:
    """The plan to decode the file. Also for one whose pixels show that it cannot be kept."""
    policy, header, placement = plan.policy, plan.header, plan.placement
    is_reduced = policy.reduces and header.kind == "JPEG"
    reduction = geometry.reduction(placement) if is_reduced else 1
    conversion = srgb.conversion(data, header) if policy.srgb else None
    kind = _type(policy, name, header)
    return Plan(
        policy, header, False, placement, reduction, conversion, kind, plan.leader, plan.turn
    )


def plan_pixels(policy: ImagePolicy, name: bytes, pixels: Pixels) -> Plan:
    """Where a file would be kept, pixels lose nothing either: they become a PNG as they are."""
    height, width, channels = pixels.shape
    if policy.keeps_files and policy.encode_type in ("", ".png"):
        stays_gray = channels == 1 and not policy.for_mean
        policy = policy._replace(encode_type="png", gray=policy.gray or stays_gray)
    header = Header("pixels", (width, height), "L" if channels == 1 else "RGB")
    placement = _place(policy, header.size)
    return Plan(policy, header, False, placement, file_type=_type(policy, name, header))


def extension(name: bytes) -> str:
    return name.rpartition(b".")[2].lower().decode("latin-1") if b"." in name else ""


def _can_keep(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    if not policy.encoded or policy.quality is not None or policy.keeps is None:
        return False
    if header.bits > 16 or header.only_opencv or header.from_samples:
        return False
    if webp.is_animated(data):  # Caffe's OpenCV cannot read one.
        return False
    if (page := header.page) and (page.rare_compression or page.in_front(data) is not data):
        return False
    if policy.range and levels.is_deep(header):
        return False
    is_safe = policy.keep_metadata or metadata.can_strip(data, header)
    return is_safe and policy.keeps(policy, name, data, header)


def _type(policy: ImagePolicy, name: bytes, header: Header) -> str:
    if not policy.encoded:
        return ""
    kind = policy.file_type or (extension(name) if policy.type_from_name else "")
    if kind not in ENCODE_TYPES:
        is_lossy = header.kind in ("JPEG", "HEIC") or (header.lossy and policy.lossy_as_jpeg)
        kind = "jpg" if is_lossy else "png"
    # PNM is the same files, with the variant chosen by the channels.
    return "pnm" if kind in ("ppm", "pgm") else kind

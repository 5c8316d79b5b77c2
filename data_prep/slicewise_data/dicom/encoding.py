"""The few kinds of element that a result repeats for every slice, as bytes in little endian (PS3.5 7.1 and 7.5).

Building and writing a pydicom object for each was most of the time that a small series took beside the network.
"""

import functools
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32


@dataclass(frozen=True)
class Encoder:
    """Elements in Implicit or in Explicit VR. The caller joins them in the order of their tags."""

    is_implicit: bool

    def header(self, keyword: str, length: int, vr: str = "") -> bytes:
        """What stands before a value of this length. `vr` chooses where the dictionary allows several."""
        tag, vr = _tag_of(keyword), vr or _vr_of(keyword)
        if self.is_implicit:
            return tag + struct.pack("<I", length)
        return tag + vr.encode() + struct.pack("<2xI" if vr in EXPLICIT_VR_LENGTH_32 else "<H", length)

    def element(self, keyword: str, value: bytes) -> bytes:
        """An element whose value is ready, but for its padding to an even length."""
        if len(value) % 2:
            value += b"\0" if _vr_of(keyword) == "UI" else b" "
        return self.header(keyword, len(value)) + value

    def sequence(self, keyword: str, *items: bytes) -> bytes:
        """A sequence of items, each given as its elements."""
        return self.element(keyword, _as_items(items))

    def image(self, sop_class: str, sop_instance: str, frame_number: int | None = None) -> bytes:
        """The elements that refer to one image, or to one frame of it."""
        return (
            self.element("ReferencedSOPClassUID", sop_class.encode())
            + self.element("ReferencedSOPInstanceUID", sop_instance.encode())
            + (self.element("ReferencedFrameNumber", b"%d" % frame_number) if frame_number else b"")
        )

    def add(self, dataset: Dataset, keyword: str, items: Iterable[bytes]) -> None:
        """Put a sequence into a data set that is to be saved in this encoding. Its items must hold only ASCII text."""
        tag, value = Tag(keyword), _as_items(items)
        if self.is_implicit:
            # No type is written, so plain bytes can stand in for the sequence.
            dataset.add_new(tag, "OB", value)
            return
        dataset[tag] = RawDataElement(tag, "SQ", len(value), value, 0, False, True)
        # pydicom copies the bytes if it takes the data set to have been read in this form. Else it parses them first.
        dataset.set_original_encoding(False, True, convert_encodings(dataset.get("SpecificCharacterSet")))

    def dataset(self, dataset: Dataset) -> bytes:
        """Any other elements, by way of pydicom."""
        buffer = DicomBytesIO()
        buffer.is_little_endian, buffer.is_implicit_VR = True, self.is_implicit
        write_dataset(buffer, dataset)
        return buffer.getvalue()


IMPLICIT, EXPLICIT = Encoder(is_implicit=True), Encoder(is_implicit=False)


def _as_items(items: Iterable[bytes]) -> bytes:
    """The value of a sequence."""
    return b"".join(struct.pack("<HHI", 0xFFFE, 0xE000, len(content)) + content for content in items)


@functools.cache
def _tag_of(keyword: str) -> bytes:
    return struct.pack("<HH", *divmod(keyword_dict[keyword], 0x10000))


_vr_of = functools.cache(dictionary_VR)

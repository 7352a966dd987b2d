"""TurboQuant vector quantization (Zandieh et al., arXiv 2504.19874)."""

from tq_core.codebook import IntegerCodebook, integer_codebook, lloyd_max
from tq_core.codec import Codec, Segment
from tq_core.packing import pack, unpack
from tq_core.quantizer import Codes, TurboQuantMSE
from tq_core.rotation import random_rotation
from tq_core.shaping import Statistics, fit_codec

__all__ = [
    "Codec",
    "Codes",
    "IntegerCodebook",
    "Segment",
    "Statistics",
    "TurboQuantMSE",
    "fit_codec",
    "integer_codebook",
    "lloyd_max",
    "pack",
    "random_rotation",
    "unpack",
]

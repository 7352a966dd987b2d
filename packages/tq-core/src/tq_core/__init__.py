"""Implements TurboQuant vector quantization (Zandieh et al., arXiv 2504.19874)."""

from tq_core.codebook import IntegerCodebook, integer_codebook, lloyd_max
from tq_core.codec import Codec, Segment, ShapedCodec
from tq_core.codes import Codes
from tq_core.groups import GroupQuantizer
from tq_core.outliers import OutlierSplit
from tq_core.packing import pack, unpack
from tq_core.quantizer import Quantizer
from tq_core.rotation import random_rotation
from tq_core.shaping import Statistics, fit_codec
from tq_core.turboquant import TurboQuantMSE, TurboQuantProd

__all__ = [
    "Codec",
    "Codes",
    "GroupQuantizer",
    "IntegerCodebook",
    "OutlierSplit",
    "Quantizer",
    "Segment",
    "ShapedCodec",
    "Statistics",
    "TurboQuantMSE",
    "TurboQuantProd",
    "fit_codec",
    "integer_codebook",
    "lloyd_max",
    "pack",
    "random_rotation",
    "unpack",
]

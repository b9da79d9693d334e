"""The older home of the MXFP8 quantizer."""

from .quantization import mxfp8_dequantize_host, mxfp8_quantize

__all__ = ["mxfp8_dequantize_host", "mxfp8_quantize"]

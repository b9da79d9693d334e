"""The names that code imports from FlashInfer's compiler front end. Nothing is compiled here."""

from . import core, env
from .core import MissingJITCacheError, gen_jit_spec

__all__ = ["MissingJITCacheError", "core", "env", "gen_jit_spec"]

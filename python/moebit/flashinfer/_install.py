"""Makes `import flashinfer` resolve to this package."""

import importlib
import pkgutil
import sys

NAME = "flashinfer"
PACKAGE = __name__.rpartition(".")[0]


def install() -> None:
    """From now on, `flashinfer` and its submodules are the stand-in's, in this process.

    It hides an installed FlashInfer, and raises RuntimeError if that has been imported already.
    """
    package = sys.modules[PACKAGE]
    if sys.modules.get(NAME) not in (None, package):
        raise RuntimeError(
            f"{sys.modules[NAME]!r} has been imported already; call install() before that"
        )
    # An alias for each module keeps a second copy from being imported under the other name.
    for found in pkgutil.walk_packages(package.__path__, f"{PACKAGE}."):
        sys.modules[NAME + found.name.removeprefix(PACKAGE)] = importlib.import_module(found.name)
    sys.modules[NAME] = package


def uninstall() -> None:
    """Undoes install() for later imports."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == NAME and getattr(module, "__name__", "").startswith(PACKAGE):
            del sys.modules[name]

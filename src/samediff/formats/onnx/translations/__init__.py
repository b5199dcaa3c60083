"""What ONNX's ops mean, a file per family. Importing this package fills the tables."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

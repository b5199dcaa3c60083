"""What ONNX's ops mean, a file per family. Importing this package fills the tables."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

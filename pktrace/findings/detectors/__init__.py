"""What pktrace can find. Each file declares symptoms, their detectors, their links and their notes."""

import importlib
import pkgutil

from pktrace.findings.declarations import SYMPTOMS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

WITHOUT_A_DROP = sorted({each.kind.cause for each in SYMPTOMS if each.kind.cause})
